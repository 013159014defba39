"""The check before a run: what `longspan data` and `longspan plan` say, drawn."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markupsafe import Markup

from longspan.ui.charts import Bar, bars
from longspan.ui.jobs.commands import Commands, Output
from longspan.ui.language import say
from longspan.ui.markup import heading, notice, paragraph, verbatim
from longspan.ui.values import to_flags

Result = dict[str, Any]

# What the commands print but leave out of their JSON.
_SAMPLE = re.compile(r"trained on what is in ⟦ ⟧\n(.*)")
_DEVICE = re.compile(r"^device +(\w+), ([0-9.]+) GiB", re.MULTILINE)
_SHORTAGE = re.compile(r"^It does not fit: .*", re.MULTILINE)
_NOTE = re.compile(r"^note: (.*)", re.MULTILINE)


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
    plan = describe_plan(result, output.stdout) if result else notice("error", output.error)
    if not result:  # `data` warns of what `plan` refuses, in the same words
        notes = [note for note in notes if output.error.removeprefix("longspan: ") not in note]
    warnings = (notice("warning", note) for note in dict.fromkeys(notes + _NOTE.findall(output.stdout)))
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
    if sample := _SAMPLE.search(printed):
        parts = enumerate(re.split("(⟦.*?⟧)", sample[1]))
        marked = Markup().join(Markup("<mark>{}</mark>").format(part) if at % 2 else part for at, part in parts)
        report += heading(say("A sample row: the model learns the marked part")) + verbatim(marked)
    return report


def describe_plan(result: Result, printed: str) -> Markup:
    if result["fits"]:
        longest = result["max_length_that_fits"]
        report = notice("good", say("It fits. So would rows of {longest:,} tokens.", longest=longest))
    else:
        shortage = _SHORTAGE.search(printed)
        report = notice("error", shortage[0] if shortage else say("It does not fit."))

    device = _DEVICE.search(printed)
    size = float(device[2]) if device else None
    needs = {say("This run"): result["device_gib"], say("Stock model"): result["baseline_device_gib"]}
    rows = [Bar(label, gib, f"{gib:,.2f} GiB", size is not None and gib > size) for label, gib in needs.items()]
    report += heading(say("Memory on each device")) + bars(rows, size)
    if device:
        report += paragraph(say("The line is what the device ({kind}) has: {size} GiB.", kind=device[1], size=size))

    length, settings = result["max_length"], result["settings"]
    if tile := settings.get("tile_size"):
        shard = min(tile, -(-length // settings["sequence_parallel_size"]))
        split = say("seq_len {length:,} → shard_len {shard:,} per device", length=length, shard=shard)
        report += Markup("<p><b>{}</b> {}</p>").format(split, say("(the longest row, and what a layer sees at once)"))
    details = Markup("<details><summary>{}</summary>{}</details>")
    return report + details.format(say("The whole plan"), verbatim(printed))


def _ask(commands: Commands, words: list[str]) -> tuple[Output, Result | None]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "result.json")
        output = commands.run([*words, "--json", str(path)])
        return output, json.loads(path.read_text()) if path.exists() else None
