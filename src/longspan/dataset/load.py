"""The rows of a run, from all its sources. A row is kept, refused or counted: none is lost in silence."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console

from longspan.dataset.cache import Entry, cache_folder, cached, prune
from longspan.dataset.encode import Encoder
from longspan.dataset.formats.files import File
from longspan.dataset.mix import interleaved, repeated
from longspan.dataset.oversize import over_length_advice
from longspan.dataset.reading.columns import Columns
from longspan.dataset.reading.keys import KNOWN
from longspan.dataset.reading.records import Records
from longspan.dataset.row_format import RowFormat
from longspan.dataset.rows import Packed, Rows, Stored
from longspan.dataset.sources.find import Name, find_files, parse_name
from longspan.dataset.tokenise import Tokeniser
from longspan.dataset.validation.overlap import check_apart, describe_overlap
from longspan.dataset.validation.split import held_out
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.terminal import progress_bar
from longspan.utils.text import counted

_MOST_OPEN = 100  # sources whose tokens stay open. A process may have as few as 256 files open


class Tally(NamedTuple):
    """What became of one flag's sources. Tokens read are tokens kept, cut and deleted."""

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
    read: Stored  # with the rows that are too long
    kept: Stored
    tally: Tally


@dataclass(frozen=True)
class Data:
    train: Rows  # packs, with packing
    validation: Rows
    documents: Stored  # the training rows before packing, in the files' order
    found: Part  # of --dataset
    paths: set[Path]  # of all files that were read
    sources: list[Name] = field(default_factory=list)  # of --dataset, as `documents.sources` numbers them
    validation_sets: dict[str, Rows] = field(default_factory=dict)  # by a short name, if there are several
    held_out: Stored = field(default_factory=lambda: Stored([]))  # the validation rows before packing
    overlap: str | None = None  # what of the validation rows training has too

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
    """With `lenient`, rows over `max_length` that nothing deals with are kept if they were tokenised, with a notice.

    `split` is taken from those of `dataset` that have several. A run that `resumes` keeps the sides that it began with.
    """
    options, notices = row_format.options, list[str]()
    columns = Columns(options.columns, KNOWN)
    stops_early = options.truncation_strategy == "error" and not lenient
    loader = _Loader(row_format, encoder, Console(quiet=quiet), stops_early, notices)
    names, held_names = ([parse_name(name) for name in each] for each in (options.dataset, options.val_dataset))
    files = {name: find_files(name, split, options, notices) for name in names}
    held_files = {name: find_files(name, "validation", options, notices) for name in held_names}
    if not resumes:
        check_apart(files, held_files)
    entries = [loader.entry(name, files[name]) for name in names]
    held_entries = [loader.entry(name, held_files[name]) for name in held_names]
    prune(cache_folder(options.dataset_cache_dir))
    paths = {Path(path) for entry in entries + held_entries for path in entry.about["paths"]}
    columns.check_found({name for entry in entries + held_entries for name in entry.about["columns"]})
    found = _within_max_length(entries, options, lenient, notices)
    train = repeated(found.kept, names, [entry.about["records"] for entry in entries], options.seed_of_data, notices)
    validation = _within_max_length(held_entries, options, lenient, notices).kept
    if options.split_dataset_ratio and train:
        (train, validation), held_names = held_out(train, options), names
    if options.interleave_prob and train:
        train = interleaved(train, names, options, notices)
    for kind, rows in (("training", train), ("validation", validation)):
        _check_labels(kind, rows, notices)
    if overlap := describe_overlap(train, validation):
        notices.append(overlap)
    row_format.check_training_rows(train)
    notify(*notices)
    trained, validated = map(row_format.as_trained, (train, validation))
    sets = {name: row_format.as_trained(rows) for name, rows in _sets(validation, held_names).items()}
    data = Data(trained, validated, train, found, paths, names, sets, validation, overlap)
    if not (options.packing and train) or too_long(train, options) or too_long(validation, options):
        return data
    return _packed(data, options.max_length, options.group_by_prefix is True)


def _sets(validation: Stored, names: Sequence[Name]) -> dict[str, Rows]:
    parts = (validation.where(validation.sources == source) for source in range(len(names)))
    sets: dict[str, Rows] = {x: rows for x, rows in zip(short_names(names), parts, strict=True) if rows.trained.any()}
    return sets if len(sets) > 1 else {}


def short_names(names: Sequence[Name]) -> list[str]:
    """For logs: the last part of each, with its number if another has the same."""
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
    """Why rows that are over `max_length` cannot be trained on as the options stand."""
    over = np.flatnonzero(rows.lengths > (options.max_length or np.inf))
    if not len(over) or (options.truncation_strategy == "delete" and len(over) < len(rows)):
        return None
    at = int(rows.lengths.argmax())
    advice = over_length_advice(int(rows.lengths[at]), rows.untokenised[at], rows.place(at), len(over) < len(rows))
    return f"Found {len(over):,} of {counted(len(rows), 'row')} over max_length {options.max_length}; {advice}"


@dataclass
class _Loader:
    """Of sources into the cache, and out of it."""

    row_format: RowFormat
    encoder: Encoder
    console: Console
    stops_early: bool
    notices: list[str]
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
                notices=self.notices,
                is_usable=tokeniser.can_use,
                stays_open=self.loaded < _MOST_OPEN,
            )
        self.loaded += 1
        self.notices += entry.about["notices"]
        return entry


def _within_max_length(entries: Sequence[Entry], options: DatasetOptions, lenient: bool, notices: list[str]) -> Part:
    read = Stored(entries)
    untokenised = read.untokenised
    if (problem := too_long(read, options)) and not lenient:
        raise Refused(problem)
    if problem:
        notices.append(f"`sft` would refuse this data. {problem}")
    whole, lengths, limit = read.column("whole"), read.lengths, options.max_length or np.inf
    deleted, is_split = (lengths > limit) & (not problem), np.append(whole[1:] == 0, False)[: len(whole)] & (whole > 0)
    is_cut = (whole > lengths) & ~is_split
    kept = read.where(~(deleted | untokenised))
    if untokenised.any():
        notices.append(
            f"The lengths of {counted(int(untokenised.sum()), 'row')} far over max_length are estimated from their "
            "beginnings. They were not tokenised."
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
            notices.append(
                f"{verb} {changed.sum():,} of {counted(tally.rows_read, 'row')} over max_length {limit} ({tokens}), "
                f"first at {read.place(int(changed.argmax()))}. Kept {counted(len(kept), 'row')} "
                f"and {tally.tokens_kept:,} of {counted(tally.tokens_read, 'token')}."
            )
    return Part(read, kept, tally)


def _check_labels(kind: str, rows: Stored, notices: list[str]) -> None:
    idle = np.flatnonzero(rows.trained == 0)
    if len(idle) == len(rows) > 0:
        raise Refused(
            f"The {kind} rows have no labels at all (see {rows[0].place}), so there is no loss. "
            "Give them replies with weight 1, or labels other than -100 after the first token."
        )
    if len(idle):
        notices.append(f"No labels in {counted(len(idle), f'{kind} row')}, first at {rows[int(idle[0])].place}.")
