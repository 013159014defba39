"""Loads the rows of a run from all its sources. A row that is not kept is always refused or reported."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console

from longspan.batch.visual import Visual
from longspan.dataset.cache import Entry, cached
from longspan.dataset.cache_folder import cache_folder, prune
from longspan.dataset.encode import Encoder
from longspan.dataset.formats.files import File
from longspan.dataset.mix import interleaved, repeated
from longspan.dataset.oversize import over_length_advice
from longspan.dataset.reading.columns import Columns
from longspan.dataset.reading.records import Records
from longspan.dataset.row_format import RowFormat
from longspan.dataset.rows import Packed, Rows, Stored
from longspan.dataset.sources.find import Name, find_files, parse_name
from longspan.dataset.tokenise import Tokeniser
from longspan.dataset.validation.overlap import check_apart, describe_overlap
from longspan.dataset.validation.split import held_out
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify
from longspan.utils.terminal import progress_bar
from longspan.utils.text import counted

_MOST_OPEN = 100  # only this many sources keep their tokens file open: a process may be limited to 256 open files


class Tally(NamedTuple):
    """Counts of what happened to the rows of `--dataset` or `--val_dataset`. Tokens read = kept + cut + deleted."""

    layouts: dict[str, int]
    rows_skipped: int
    rows_read: int
    rows_kept: int
    rows_cut: int
    rows_split: int
    rows_deleted: int
    tokens_read: int
    tokens_kept: int
    tokens_cut: int
    tokens_deleted: int


class Part(NamedTuple):
    read: Stored  # all rows, including those over max_length
    kept: Stored
    tally: Tally


@dataclass(frozen=True)
class Data:
    train: Rows  # with --packing, each item is a pack of rows
    validation: Rows
    documents: Stored  # the training rows before packing, in the files' order
    found: Part  # the rows of --dataset as read and as kept, with their counts
    paths: set[Path]  # every file that was read
    sources: list[Name] = field(default_factory=list)  # the entries of --dataset; `documents.sources` indexes this
    validation_sets: dict[str, Rows] = field(default_factory=dict)  # by source, if there are several
    held_out: Stored = field(default_factory=lambda: Stored([]))  # the validation rows before packing
    overlap: str | None = None  # a notice, if validation rows or their documents also occur in training
    visuals: Sequence[Visual] = ()  # the images and videos of all rows, once for each source that has them

    def fingerprint(self) -> str:
        return self.train.fingerprint()


def load_data(
    row_format: RowFormat,
    encoder: Encoder,
    quiet: bool = False,
    lenient: bool = False,
    split: str = "train",
    resumes: bool = False,
) -> Data:
    """Read, tokenise, check, split and pack the training and validation data.

    With `lenient`, rows over `max_length` give a notice where they would give an error, and are kept if they were
    tokenised. `split` is the split to take from a source in `--dataset` that has several. With `resumes`, a file that
    is in both the training and the validation data is accepted, because the run began that way.
    """
    options = row_format.options
    columns = Columns(options.columns)
    stops_early = options.truncation_strategy == "error" and not lenient
    loader = _Loader(row_format, encoder, Console(quiet=quiet), stops_early)
    names, held_names = ([parse_name(name) for name in each] for each in (options.dataset, options.val_dataset))
    with collected() as notices:  # the notices are shown only if the data is accepted
        files = {name: find_files(name, split, options) for name in names}
        held_files = {name: find_files(name, "validation", options) for name in held_names}
        if not resumes:
            check_apart(files, held_files)
        entries = [loader.entry(name, files[name]) for name in names]
        held_entries = [loader.entry(name, held_files[name]) for name in held_names]
        prune(cache_folder(options.dataset_cache_dir))
        paths = {Path(path) for entry in entries + held_entries for path in entry.about["paths"]}
        columns.check_found({name for entry in entries + held_entries for name in entry.about["columns"]})
        found = _within_max_length(entries, options, lenient)
        train = repeated(found.kept, names, [entry.about["records"] for entry in entries], options.seed_of_data)
        validation = _within_max_length(held_entries, options, lenient).kept
        if options.split_dataset_ratio and train:
            (train, validation), held_names = held_out(train, names, options), names
        if options.interleave_prob and train:
            train = interleaved(train, names, options)
        for kind, rows in (("training", train), ("validation", validation)):
            _check_labels(kind, rows)
        if overlap := describe_overlap(train, validation):
            notify(overlap)
        row_format.check_training_rows(train)
    notify(*notices)
    trained, validated = map(row_format.as_trained, (train, validation))
    sets = {name: row_format.as_trained(rows) for name, rows in _sets(validation, held_names).items()}
    visuals = [visual for entry in entries + held_entries for visual in entry.visuals]
    data = Data(trained, validated, train, found, paths, names, sets, validation, overlap, visuals)
    if not (options.packing and train) or too_long(train, options) or too_long(validation, options):
        return data
    return _packed(data, options.max_length, options.group_by_prefix is True)


def _sets(validation: Stored, names: Sequence[Name]) -> dict[str, Rows]:
    parts = (validation.where(validation.sources == source) for source in range(len(names)))
    sets: dict[str, Rows] = {x: rows for x, rows in zip(short_names(names), parts, strict=True) if rows.trained.any()}
    return sets if len(sets) > 1 else {}


def short_names(names: Sequence[Name]) -> list[str]:
    """Return a name for each source in the logs: its subset or its file's stem, numbered if two are equal."""
    ends = [re.sub(r"\W+", "_", name.subset or Path(name.place).name.partition(".")[0]).strip("_") for name in names]
    return [end if end and ends.count(end) == 1 else f"{end or 'set'}_{number}" for number, end in enumerate(ends, 1)]


def _packed(data: Data, limit: int | None, grouped: bool) -> Data:
    if not limit:
        raise Refused("--packing needs to know how long a pack may be. Set --max_length.")
    packs = Packed(data.train, limit, grouped)
    notify(
        f"Packed {counted(len(data.train), 'row')} into {counted(len(packs), 'pack')}, "
        f"{packs.lengths.mean() / limit:.0%} full. Batches and steps count packs."
    )
    sets: dict[str, Rows] = {name: Packed(rows, limit) for name, rows in data.validation_sets.items()}
    return replace(data, train=packs, validation=Packed(data.validation, limit), validation_sets=sets)


def too_long(rows: Stored, options: DatasetOptions) -> str | None:
    """Return the error message for rows over `max_length`, or None if there are none or they can be deleted."""
    over = np.flatnonzero(rows.lengths > (options.max_length or np.inf))
    if not len(over) or (options.truncation_strategy == "delete" and len(over) < len(rows)):
        return None
    at = int(rows.lengths.argmax())
    advice = over_length_advice(int(rows.lengths[at]), rows.untokenised[at], rows.place(at), len(over) < len(rows))
    return f"Found {len(over):,} of {counted(len(rows), 'row')} over max_length {options.max_length}; {advice}"


@dataclass
class _Loader:
    """Gets each source's entry from the token cache, and tokenises the source first if necessary."""

    row_format: RowFormat
    encoder: Encoder
    console: Console
    stops_early: bool
    loaded: int = 0

    def entry(self, name: Name, files: Sequence[File]) -> Entry:
        options = self.row_format.options
        with progress_bar(self.console, f"tokenising {name}") as bar:
            records = Records(name, files, options, bar.report)
            tokeniser = Tokeniser(records, self.encoder, self.row_format, self.stops_early)
            entry = cached(
                cache_folder(options.dataset_cache_dir),
                tokeniser.key(),
                tokeniser.build,
                waiting=partial(bar.report, 0, "in another process"),
                is_usable=tokeniser.can_use,
                stays_open=self.loaded < _MOST_OPEN,
            )
        self.loaded, entry.visuals = self.loaded + 1, tokeniser.visuals_of(entry)
        notify(*entry.about["notices"])
        return entry


def _within_max_length(entries: Sequence[Entry], options: DatasetOptions, lenient: bool) -> Part:
    read = Stored(entries)
    untokenised = read.untokenised
    if (problem := too_long(read, options)) and not lenient:
        raise Refused(problem)
    if problem:
        notify(f"`sft` would refuse this data. {problem}")
    whole, lengths, limit = read.column("whole"), read.lengths, options.max_length or np.inf
    deleted, is_split = (lengths > limit) & (not problem), np.append(whole[1:] == 0, False)[: len(whole)] & (whole > 0)
    is_cut = (whole > lengths) & ~is_split
    kept = read.where(~(deleted | untokenised))
    if untokenised.any():
        notify(
            f"The lengths of {counted(int(untokenised.sum()), 'row')} far over max_length are estimated from the "
            "start of their text, because those rows were not tokenised in full."
        )
    tally = Tally(
        layouts=sum((Counter(entry.about["layouts"]) for entry in entries), Counter()),
        rows_skipped=sum(entry.about["skipped"] for entry in entries),
        rows_read=int(np.count_nonzero(whole)),
        rows_kept=len(kept),
        rows_cut=int(is_cut.sum()),
        rows_split=int(is_split.sum()),
        rows_deleted=int(deleted.sum()),
        tokens_read=int(whole.sum()),
        tokens_kept=int(kept.lengths.sum()),
        tokens_cut=int(whole.sum() - lengths.sum()),
        tokens_deleted=int(lengths[deleted].sum()),
    )
    side = "middle" if options.truncation_strategy == "split" else options.truncation_strategy
    changes = [
        (deleted, "Deleted", counted(tally.tokens_deleted, "token")),
        (is_split, "Split", "0 tokens lost"),
        (is_cut, f"Cut the {side} of", counted(tally.tokens_cut, "token")),
    ]
    for changed, verb, tokens in changes:
        if changed.any():
            notify(
                f"{verb} {changed.sum():,} of {counted(tally.rows_read, 'row')} over max_length {limit} ({tokens}), "
                f"first at {read.place(int(changed.argmax()))}. Kept {counted(len(kept), 'row')} "
                f"and {tally.tokens_kept:,} of {counted(tally.tokens_read, 'token')}."
            )
    return Part(read, kept, tally)


def _check_labels(kind: str, rows: Stored) -> None:
    idle = np.flatnonzero(rows.trained == 0)
    if len(idle) == len(rows) > 0:
        raise Refused(
            f"The {kind} rows have no labels at all (see {rows[0].place}), so there is no loss. "
            "Give them replies with weight 1, or labels other than -100 after the first token."
        )
    if len(idle):
        notify(f"No labels in {counted(len(idle), f'{kind} row')}, first at {rows[int(idle[0])].place}.")
