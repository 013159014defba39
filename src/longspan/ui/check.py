"""The check before a run: what `longspan data` and `longspan plan` say, drawn."""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markupsafe import Markup

from longspan.text import percent
from longspan.ui.charts import Bar, bars
from longspan.ui.jobs.commands import Commands, Output
from longspan.ui.language import say
from longspan.ui.markup import heading, notice, paragraph, verbatim
from longspan.ui.values import to_flags

Result = dict[str, Any]


def check(commands: Commands, options: dict[str, Any]) -> Iterator[Markup]:
    """The report as it grows. Without data, the plan is for rows of max_length."""
    flags, data, notes = to_flags(options), Markup(), []
    if options.get("dataset"):
        yield notice("busy", say("Reading the data…"))
        output, result = _ask(commands, ["data", *flags, "--samples", "1"])
        if not result:
            yield notice("error", output.error)
            return
        data, notes = describe_data(result, output.stdout), result["notices"]
    yield notice("busy", say("Working out the memory…")) + data
    output, result = _ask(commands, ["plan", *flags])
    if result:
        plan, notes = describe_plan(result, output.stdout), notes + result["notices"]
    else:  # `data` warns of what `plan` refuses, in the same words
        plan = notice("error", output.error)
        notes = [note for note in notes if output.error.removeprefix("longspan: ") not in note]
    warnings = (notice("warning", note) for note in dict.fromkeys(notes))
    yield plan + data + Markup().join(warnings)


def describe_data(result: Result, printed: str) -> Markup:
    limit, over = result["max_length"], result["rows_over_max_length"]
    rows = [
        Bar(f"{x['from']:,} - {x['to']:,}", x["rows"], f"{x['rows']:,}", bool(limit) and x["from"] > limit)
        for x in result["histogram"]
        if x["rows"]
    ]
    if over:
        count = say("Rows over max_length ({limit:,}), in red: {rows:,}.", limit=limit, rows=over)
        remedy = say("Under Advanced settings > Data, truncation_strategy says what becomes of them.")
        verdict = notice("warning", count + " " + remedy)
    else:
        verdict = paragraph(say("No row is over max_length ({limit}).", limit=f"{limit:,}" if limit else "∞"))
    report = heading(say("Rows by length in tokens")) + bars(rows) + verdict
    for sample in result["samples"][:1]:
        parts = enumerate(re.split("(⟦.*?⟧)", sample["text"]))
        marked = Markup().join(Markup("<mark>{}</mark>").format(part) if at % 2 else part for at, part in parts)
        report += heading(say("A sample row: the model learns the marked part")) + verbatim(marked)
    return report + _folded(say("The whole report"), printed)


def describe_plan(result: Result, printed: str) -> Markup:
    if result["fits"]:
        longest = result["max_length_that_fits"]
        report = notice("good", say("It fits. So would rows of {longest:,} tokens.", longest=longest))
    else:
        report = notice("error", result["verdict"])

    size = round(result["device_capacity_gib"], 1)
    needs = {say("This run"): result["device_gib"], say("Stock model"): result["baseline_device_gib"]}
    rows = [Bar(label, gib, f"{gib:,.2f} GiB", gib > size) for label, gib in needs.items()]
    report += heading(say("Memory on each device")) + bars(rows, size)
    report += paragraph(say("The line is what the device ({kind}) has: {size} GiB.", kind=result["device"], size=size))

    length, settings = result["max_length"], result["settings"]
    if tile := settings.get("tile_size"):
        shard = min(tile, math.ceil(length / settings["sequence_parallel_size"]))
        split = say("seq_len {length:,} → shard_len {shard:,} per device", length=length, shard=shard)
        report += Markup("<p><b>{}</b> {}</p>").format(split, say("(the longest row, and what a layer sees at once)"))
    return report + _describe_saving(result) + _folded(say("The whole plan"), printed)


def _describe_saving(result: Result) -> Markup:
    share, grouped, report = result.get("computed_share", 1), result.get("computed_share_if_grouped", 1), Markup()
    if share < 1:
        said = say(
            "Rows of a step begin alike, so only about {share} of their tokens are computed.", share=percent(share)
        )
        report += notice("good", said)
    if grouped < share:
        report += paragraph(
            say(
                "With group_by_prefix, under Advanced settings > Data, about {share} of the tokens would be computed.",
                share=percent(grouped),
            )
        )
    return report


def _folded(title: str, printed: str) -> Markup:
    return Markup("<details><summary>{}</summary>{}</details>").format(title, verbatim(printed))


def _ask(commands: Commands, words: list[str]) -> tuple[Output, Result | None]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "result.json")
        output = commands.run([*words, "--json", str(path)])
        return output, json.loads(path.read_text()) if path.exists() else None
