"""`longspan data`: shows what `sft` would train on. It loads the model's tokenizer, but not its weights."""

import json
import math
import textwrap
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from longspan.batch.row import BadRow, Row
from longspan.dataset.cache_folder import CONVERTED, cache_folder
from longspan.dataset.formats.documents import PRINTED, WEB, document_text, is_shown
from longspan.dataset.formats.files import File
from longspan.dataset.given import with_system_text
from longspan.dataset.load import Data, load_data
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.order import step_size, with_steps
from longspan.dataset.sharing.saving import describe_saving, find_saving, rules_for
from longspan.dataset.show import describe_lengths, describe_visuals, histogram, marked, previews
from longspan.engine.hf.embed_and_head import rope_class, steady_length
from longspan.models.classifier import with_head
from longspan.models.rope import extend_context
from longspan.models.source import find_model
from longspan.objectives.base import encoder_for, objective_for
from longspan.objectives.labels import with_classes
from longspan.options.commands import DataCommandOptions
from longspan.options.resolve import check_command_values, complete
from longspan.options.schema import WorkloadOptions
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import user_path, write_result
from longspan.utils.notices import held_back
from longspan.utils.terminal import Terminal
from longspan.utils.text import counted, printable

_BAR = 40  # the width of the histogram's longest bar, in characters
_BEGINNING = 600  # the characters that are shown of a converted document


def run(given: dict[str, Any]) -> dict[str, Any]:
    # Notes are collected, to be printed at the end of the report.
    with paths_checked(), Terminal(stderr=True).showing_notices(), held_back() as notices:
        own, asked = check_command_values(given, DataCommandOptions)
        source = find_model(options := with_classes(complete(with_system_text(asked))), needs_weights=False)
        source, of_head = with_head(source, options)
        options = options.updated(**of_head)
        limit = extend_context(source.config, options).limit
        options = options.updated(max_length=options.max_length or limit)
        encoder = encoder_for(source, options)
        found = load_data(objective := objective_for(options), encoder, lenient=not own.dump)
        _check_targets([own.dump, own.json_file], found)
        if own.dump and found.visuals:
            raise Refused("--dump writes only tokens, so its rows would lose their images. Use --full_samples true.")

    lengths = found.found.read.column("whole")
    over = lengths[lengths > (options.max_length or np.inf)]
    samples = [(row, marked(row, source.tokenizer, own.full_samples)) for row in _samples(found.documents, own.samples)]
    result = found.found.tally._asdict() | {
        "max_length": options.max_length,
        "rows_over_max_length": len(over),
        "tokens_over_max_length": int((over - (options.max_length or 0)).sum()),
        "tokens_trained": int(found.train.trained.sum()),
        "sources": _sources(found),
        "longest": int(lengths.max()),
        "histogram": histogram(lengths[lengths > 0], options.max_length),
        "samples": [
            {"place": row.place, "text": text.plain} | previews(row) | objective.columns_of(row)
            for row, text in samples
        ],
        "documents": _documents(found, options),
        "notices": notices,
    }
    if found.train:
        rules = rules_for(options, partial(rope_class, source.text))
        found, options = with_steps(found, options, size := step_size(found, options, asked, 1), 1, rules)
        saving = find_saving(found, options, size, 1, rules)
        said = describe_saving(saving, options, steady_length(source.text), int(found.documents.lengths.max()))
        result |= saving.result(options) | {"sharing": said}
    Console(highlight=False).print(_report(result, found, options, samples), soft_wrap=True)
    if own.dump:
        write_result(own.dump, (json.dumps(_dumped(row) | objective.columns_of(row)) + "\n" for row in found.documents))
    if own.json_file:
        write_result(own.json_file, [json.dumps(result, indent=2) + "\n"])
    return result


def _report(result: dict[str, Any], found: Data, options: WorkloadOptions, samples: list[tuple[Row, Text]]) -> Text:
    text = Text()

    def line(name: str, value: str) -> None:
        text.append(f"{name:<12}", "bold").append(printable(value) + "\n")

    for index, (layout, count) in enumerate(result["layouts"].most_common()):
        line("" if index else "layout", f"{layout}: {count:,}")
    if options.objective.has_head:
        line("objective", objective_for(options).describe()["objective"])
    if found.documents:
        line("training", describe_lengths(found.documents))
    for each in result["sources"] if len(result["sources"]) > 1 else ():
        share = each["tokens"] / max(1, found.documents.lengths.sum())
        sizes = f"{counted(each['rows'], 'row')}, {counted(each['tokens'], 'token')} ({share:.0%})"
        line("", f"{each['name']}: {sizes}, {each['tokens_trained']:,} labelled")
    if found.visuals:
        line("images", describe_visuals(found.visuals))
    if found.validation:
        line("validation", describe_lengths(found.validation))
    for name, rows_of_set in found.validation_sets.items():
        line("", f"{name}: {describe_lengths(rows_of_set)}")
    if result.get("sharing"):
        line("sharing", result["sharing"])
    rows, tokens = counted(result["rows_over_max_length"], "row"), counted(result["tokens_over_max_length"], "token")
    line("max_length", f"{options.max_length or 'none'}: {rows} over it, by {tokens} in all")
    text.append("\ntokens in a row, before any cut\n", "bold")
    most = max(each["rows"] for each in result["histogram"])
    for each in (each for each in result["histogram"] if each["rows"]):
        is_over = each["from"] > (options.max_length or np.inf)
        bar = "█" * math.ceil(_BAR * each["rows"] / most)
        text.append(f"{each['from']:>10,} to {each['to']:<10,} {each['rows']:>9,} ")
        if is_over:
            text.append(f"{bar}  over max_length\n", "red")
        else:
            text.append(f"{bar}\n", "cyan")
    for each in result["documents"]:
        text.append(f"\n{printable(each['path'])}", "bold")
        text.append(f", the first of {counted(each['count'], each['format'] + ' file')}, as the model sees it:\n")
        text.append(textwrap.indent(printable(each["beginning"]), "  ") + "\n", "dim")
    reading = "scored at its end" if options.objective.has_head else "trained on what is in ⟦ ⟧"
    for row, shown in samples:
        text.append(f"\n{printable(row.place)}", "bold").append(f": {len(row):,} tokens, {reading}\n")
        text.append(shown).append("\n")
        for name, value in objective_for(options).columns_of(row).items():
            line(name, str(value))
    for notice in result["notices"]:
        text.append(f"\nnote: {printable(notice)}", "yellow")
    return text


def _dumped(row: Row) -> dict[str, Any]:
    if len(pair := row.documents()) == 2:
        return {"chosen": _dumped(pair[0]), "rejected": _dumped(pair[1])}
    record: dict[str, Any] = {"input_ids": row.ids.tolist(), "labels": row.labels.tolist()}
    record |= {} if row.weights is None else {"loss_scale": row.weights.tolist()}
    return record if row.is_desirable is None else record | {"label": row.is_desirable}


def _sources(found: Data) -> list[dict[str, Any]]:
    """The rows, tokens and trained tokens that each data set contributes to an epoch."""
    rows, count = found.documents, len(found.sources)
    sums = (np.bincount(rows.sources, each, count).astype(int) for each in (None, rows.lengths, rows.trained))
    return [
        {"name": str(name), "rows": int(size), "tokens": int(tokens), "tokens_trained": int(trained)}
        for name, size, tokens, trained in zip(found.sources, *sums, strict=True)
    ]


def _documents(found: Data, options: WorkloadOptions) -> list[dict[str, Any]]:
    """For each format that was converted to Markdown: the number of files, and how the first begins."""
    shown, kept_in = [], cache_folder(options.dataset_cache_dir) / CONVERTED
    for suffix in PRINTED if options.join_files else PRINTED + WEB:
        if paths := sorted(x for x in found.paths if x.suffix.lower() == suffix and not is_shown(x, options)):
            with suppress(BadRow):  # --strict false has skipped the file
                text = document_text(File(paths[0], str(paths[0])), options.dataset_encoding, kept_in)
                beginning = text[:_BEGINNING] + " …" * (len(text) > _BEGINNING)
                shown.append({"format": suffix, "count": len(paths), "path": str(paths[0]), "beginning": beginning})
    return shown


def _samples(rows: Rows, count: int) -> list[Row]:
    """Up to `count` rows to show: the first, the longest, and others spread evenly over the data."""
    if not rows:
        return []
    spread = np.linspace(len(rows) - 1, 0, min(count, len(rows)), dtype=int).tolist()
    return [rows[at] for at in list(dict.fromkeys([0, int(rows.lengths.argmax()), *spread]))[:count]]


def _check_targets(names: list[str | None], found: Data) -> None:
    for target in (user_path(name) for name in names if name):
        if target.exists() and any(target.samefile(path) for path in found.paths):
            raise Refused(f"{target} is one of the data files, and would be overwritten. Name another file.")
