"""Draws the result of the Check button: the reports of `longspan data` and `longspan plan`."""

import re
from pathlib import Path
from typing import Any

from markupsafe import Markup

from longspan.options.objectives import SUPERVISED, ObjectiveSpec
from longspan.ui.charts import Bar, bars
from longspan.ui.jobs.checks import Check
from longspan.ui.language import say
from longspan.ui.markup import Places, failure, folded, heading, notes, notice, paragraph, thumbnails, verbatim
from longspan.ui.objective import spec_of
from longspan.ui.values import as_text
from longspan.utils.text import percent

Result = dict[str, Any]


def describe_check(check: Check, is_outdated: bool = False, places: Places | None = None) -> Markup:
    """Draw a check as far as it has got. If the form has changed since (`is_outdated`), hide its verdict."""
    state, results, output = check.job.state(), check.job.results(), check.job.output()
    data = Markup()
    if "data" in results:
        result, printed = results["data"]
        data = describe_data(result, printed, spec_of(check.options))
    said = [*output.notes, *(note for result, _ in results.values() for note in result["notices"])]
    if is_outdated and state != "failed":
        return notice("warning", say("The form has changed since this check. Check again.")) + data
    match state:
        case "running":
            return notice("busy", say("Working out the memory…") if data else say("Reading the data…")) + data
        case "done":
            return describe_plan(*results["plan"]) + notes(said) + data
        case "failed":  # drop a note from `data` that only repeats the error from `plan`
            said = [note for note in said if output.error.removeprefix("longspan: ") not in note]
            return failure(say("The check found a problem."), output.error, places, is_outdated) + notes(said) + data
    return notice("warning", say("Cancelled."))


def describe_data(result: Result, printed: str, objective: ObjectiveSpec = SUPERVISED) -> Markup:
    limit, over = result["max_length"], result["rows_over_max_length"]
    rows = [
        Bar(f"{x['from']:,} - {x['to']:,}", x["rows"], f"{x['rows']:,}", bool(limit) and x["from"] > limit)
        for x in result["histogram"]
        if x["rows"]
    ]
    if over:
        count = say("Rows over --max_length ({limit:,}), in red: {rows:,}.", limit=limit, rows=over)
        remedy = say("To choose what happens to them, set --truncation_strategy under Advanced settings > Data.")
        verdict = notice("warning", count + " " + remedy)
    else:
        verdict = paragraph(say("No row is over --max_length ({limit}).", limit=f"{limit:,}" if limit else "∞"))
    report = heading(say("Rows by length in tokens")) + bars(rows) + verdict
    report += Markup().join(_describe_sample(sample, objective) for sample in result["samples"][:1])
    for each in result["documents"]:
        title = say("How {name} begins, as the model sees it", name=Path(each["path"]).name)
        report += folded(title, verbatim(each["beginning"]))
    return report + folded(say("The whole report"), verbatim(printed))


def _describe_sample(sample: Result, objective: ObjectiveSpec) -> Markup:
    parts = enumerate(re.split("(⟦.*?⟧)", sample["text"]))
    text = verbatim(Markup().join(Markup("<mark>{}</mark>").format(part) if at % 2 else part for at, part in parts))
    if images := sample["images"]:
        said = say("Images in this row: {count:,}. The model sees these first:", count=sample["image_count"])
        text += paragraph(said) + thumbnails(images)
    if "label" in sample:
        label = paragraph(say("Its label: {label}", label=as_text(sample["label"])))
        return heading(say("A sample row: the model learns its label")) + text + label
    if objective.samples:
        return heading(say("A sample row: the model samples its own replies in place of the marked part")) + text
    if objective.compares:
        return heading(say("A sample row: the marked replies are scored")) + text
    return heading(say("A sample row: the model learns the marked part")) + text


def describe_plan(result: Result, printed: str) -> Markup:
    parts = (_describe_verdict, _describe_saving, _describe_memory, _describe_lengths)
    return Markup().join(describe(result) for describe in parts) + folded(say("The whole plan"), verbatim(printed))


def _describe_verdict(result: Result) -> Markup:
    if not result["fits"]:
        return failure(say("It does not fit."), result["verdict"].removeprefix("It does not fit: "))
    if unchecked := result.get("unchecked"):
        names = {"device": say("the device's memory"), "host": say("CPU memory (RAM)"), "disk": say("the disk")}
        said = say("Whether it fits is not known, since this was not checked:")
        return notice("warning", said + " " + Markup(", ").join(names[name] for name in unchecked))
    longest = result["max_length_that_fits"]
    if result.get("longest_limited_by") != "model":
        return notice("good", say("It fits. So would rows of {longest:,} tokens.", longest=longest))
    if result["max_length"] > longest:
        said = say("It fits, but the rows are longer than the model's limit of {longest:,} tokens.", longest=longest)
        return notice("warning", said)
    return notice("good", say("It fits. So would rows of {longest:,} tokens, the model's limit.", longest=longest))


def _describe_memory(result: Result) -> Markup:
    size = round(result["device_capacity_gib"], 1)
    needs = {
        say("Minimum for this run"): (least := result.get("least_device_gib")),
        say("This run"): result["device_gib"],
        say("Stock model"): result["baseline_device_gib"],
    }
    rows = [Bar(label, gib, f"{gib:,.2f} GiB", gib > size) for label, gib in needs.items() if gib is not None]
    said = say("The line marks the memory of the device ({kind}): {size} GiB.", kind=result["device"], size=size)
    if result["fits"] and least and round(least, 2) < round(result["device_gib"], 2):
        said += " " + say("This run uses spare memory to go faster. To limit that, set --device_memory.")
    if result.get("memory_basis") == "bound":
        said += " " + say("These are upper bounds: the run may need far less.")
    return heading(say("Memory on each device")) + bars(rows, size) + paragraph(said)


def _describe_lengths(result: Result) -> Markup:
    lines = []
    if shard := result.get("shard_len"):
        split = f"seq_len {result['max_length']:,} → shard_len {shard:,}"
        lines.append(Markup("<b>{}</b> {}").format(split, say("(the longest row, and each device's share)")))
    if tile := result["settings"].get("tile_size"):
        lines.append(
            Markup("<b>tile_size {:,}</b> {}").format(tile, say("(the most tokens that a layer sees at once)"))
        )
    return paragraph(Markup("<br>").join(lines))


def _describe_saving(result: Result) -> Markup:
    share, grouped, report = result.get("computed_share", 1), result.get("computed_share_if_grouped", 1), Markup()
    if share < 1:
        said = say(
            "Rows in a step share prefixes, so only about {share} of their tokens are computed.", share=percent(share)
        )
        report += paragraph(said)
    if grouped < share:
        said = say(
            "With rows grouped by document, about {share} of the tokens would be computed.", share=percent(grouped)
        )
        report += paragraph(said)
    return report
