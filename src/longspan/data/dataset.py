"""Read the files of a run into rows. A row is kept, refused or counted: none is lost in silence."""

import hashlib
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from longspan.data.encode import Encoder
from longspan.data.jsonl import check_file, parse_line, read_lines
from longspan.data.layouts import read_example
from longspan.data.row import BadRow, Row
from longspan.errors import Refused
from longspan.options.schema import SftOptions
from longspan.text import counted


@dataclass(frozen=True)
class Data:
    train: list[Row]
    validation: list[Row]
    notices: list[str]

    def fingerprint(self) -> str:
        """Of the training rows' tokens, labels and order."""
        digest = hashlib.sha256()
        for row in self.train:
            digest.update(len(row).to_bytes(8, "little") + row.ids.tobytes() + row.labels.tobytes())
        return digest.hexdigest()


def locate(name: str) -> str:
    """`FILE` or `FILE#N` with an absolute path, once the file is known to be there."""
    path, count = _split(name)
    check_file(path)
    return f"{path.absolute()}{'' if count is None else f'#{count}'}"


def load_data(options: SftOptions, encoder: Encoder) -> Data:
    notices: list[str] = []
    train = _read(options.dataset, options, encoder, notices)
    validation = _read(options.val_dataset, options, encoder, notices)
    if options.split_dataset_ratio:
        count = max(1, int(len(train) * options.split_dataset_ratio))
        if count == len(train):
            raise Refused("--split_dataset_ratio would leave no row to train on. Add rows, or leave it out.")
        held = set(random.Random(options.seed).sample(range(len(train)), count))
        validation = [row for index, row in enumerate(train) if index in held]
        train = [row for index, row in enumerate(train) if index not in held]
    for kind, rows in (("training", train), ("validation", validation)):
        idle = [row for row in rows if not row.trained]
        if rows and len(idle) == len(rows):
            raise Refused(
                f"The {kind} rows have no labels at all (see {rows[0].place}), so there is no loss. "
                "Give them replies with weight 1, or labels other than -100 after the first token."
            )
        if idle:
            notices.append(f"No labels in {counted(len(idle), f'{kind} row')}, first at {idle[0].place}.")
    return Data(train, validation, notices)


def _read(names: list[str], options: SftOptions, encoder: Encoder, notices: list[str]) -> list[Row]:
    kept = []
    for name in names:
        rows: list[Row] = []
        broken: list[str] = []
        unused: set[str] = set()
        for place, line in _lines(name, options.seed):
            try:
                example, keys = read_example(parse_line(line))
                rows.append(encoder.encode(example, place))
                unused.update(keys)
            except BadRow as error:
                if options.strict:
                    raise Refused(f"{place} {error}. To skip such rows, add --strict false.") from None
                broken.append(f"{place} {error}.")
        if not rows:
            raise Refused(f"{name} has no usable rows. {broken[0] if broken else 'Write one JSON object to a line.'}")
        if broken:
            notices.append(f"Skipped {counted(len(broken), 'broken row')}. The first: {broken[0]}")
        if unused:
            notices.append(f"Keys of {name} that are not trained on: {', '.join(sorted(unused))}.")
        kept += _within_max_length(rows, options, notices)
    return kept


def _within_max_length(rows: list[Row], options: SftOptions, notices: list[str]) -> list[Row]:
    limit = options.max_length
    over = [row for row in rows if limit and len(row) > limit]
    if not limit or not over:
        return rows
    longest = max(over, key=len)
    found = f"{len(over):,} of {counted(len(rows), 'row')} over max_length {limit}"
    if options.truncation_strategy == "error" or len(over) == len(rows):
        other = "" if len(over) == len(rows) else ", or drop such rows with --truncation_strategy delete"
        raise Refused(
            f"Found {found}; the longest, {longest.place}, has {len(longest)} tokens. "
            f"Set --max_length {len(longest)}{other}."
        )
    notices.append(f"Deleted {found} ({counted(sum(map(len, over)), 'token')}), first at {over[0].place}.")
    return [row for row in rows if len(row) <= limit]


def _lines(name: str, seed: int) -> Iterator[tuple[str, str]]:
    path, count = _split(name)
    chosen = None
    if count is not None:
        numbers = [number for number, _ in read_lines(path)]
        if not 0 < count <= len(numbers):
            raise Refused(
                f"{name} asks for {count} rows, and the file has {len(numbers)}. Change or drop the #{count}."
            )
        chosen = set(random.Random(seed).sample(numbers, count))
    return ((f"{path} line {number}", line) for number, line in read_lines(path) if chosen is None or number in chosen)


def _split(name: str) -> tuple[Path, int | None]:
    sampled = re.fullmatch(r"(.+)#([0-9]+)", name)
    if sampled and not Path(name).expanduser().exists():
        return Path(sampled[1]).expanduser(), int(sampled[2])
    return Path(name).expanduser(), None
