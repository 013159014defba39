"""Read one source into the cache, on several threads, in bounded memory. Every record is kept, refused or counted."""

import hashlib
import json
import math
import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.cache import Entry, Extras, Writer
from longspan.dataset.encode import Encoded, Encoder
from longspan.dataset.formats.files import File
from longspan.dataset.oversize import NoRoom, over_length_advice
from longspan.dataset.reading.layouts import Reading, prompt_hash
from longspan.dataset.reading.records import Found, Origin, Records
from longspan.dataset.row_format import RowFormat
from longspan.utils.errors import Refused
from longspan.utils.text import counted

_CHUNK_ROWS, _CHUNK_SIZE = 64, 2**16  # a thread's job is this many records, or characters
_IN_FLIGHT = 2**24  # characters that all threads may hold, unless one record has more
_MOST_NAMES = 50  # of columns, that are remembered for messages
_MOST_TOKENS_OVER = 2**20  # in rows that will be refused: a few seconds' work


class _Version(NamedTuple):
    digest: str
    modified: int  # which tells an edit that was undone again


class _Outcome(NamedTuple):
    origin: Origin
    encoded: list[Encoded] | BadRow
    layout: str = ""
    columns: Iterable[str] = ()
    unused: Iterable[str] = ()
    notes: Iterable[str] = ()
    prompt: int = 0


class Tokeniser:
    def __init__(self, records: Records, encoder: Encoder, row_format: RowFormat, stops_early: bool = False) -> None:
        """With `stops_early`, a source that has much text over `max_length` is refused before it is read to its end."""
        self.records, self.encoder, self._format, self._stops_early = records, encoder, row_format, stops_early
        self.name, self.files, self.options = records.name, records.files, records.options

    def key(self) -> str:
        """Of the files' content, the tokenizer, the template, the options, and the code that applies them."""
        options = self.options
        facts: list[Any] = [sorted((str(path), each.digest) for path, each in self._versions.items())]
        facts += [[file.name for file in self.files], self.encoder.identity(), _code_identity()]
        facts += [self.name.sample, self.name.sample and options.seed_of_data, options.strict, options.dataset_encoding]
        facts += [list((options.columns or {}).items()), self.records.is_joined and self.name.place]
        facts += [options.objective.implementation]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def can_use(self, entry: Entry) -> bool:
        """Rows that were left untokenised for one `max_length` may fit a greater one."""
        limit = entry.about["untokenised_over"]
        return limit is None or (self.options.max_length or math.inf) <= limit

    def build(self, writer: Writer) -> dict[str, Any]:
        versions = self._versions
        try:
            return self._build(writer)
        except MemoryError:
            raise Refused(f"Out of memory while reading {self.name}. Divide its longest rows.") from None
        finally:  # also after a refusal, since a file that is being written ends in half a line
            for path, before in versions.items():
                if _version_of(path) != before:
                    raise Refused(f"{path} changed while it was being read. Run again when it is complete.")

    @cached_property
    def _versions(self) -> dict[Path, _Version]:
        """The files as they were when the key was made."""
        return {path: _version_of(path) for path in {file.path for file in self.files}}

    def _build(self, writer: Writer) -> dict[str, Any]:
        layouts, unused, notes, columns = Counter[str](), Counter[str](), Counter[str](), set[str]()
        broken, first_broken, firsts = 0, "", dict[str, str]()
        untokenised_over, records = None, 0
        for outcome in self._until_too_much_is_over(self._outcomes()):
            place, records = self._place(outcome), outcome.origin.record + 1
            columns.update(
                x for x in outcome.columns if x in self.records.columns.sources or len(columns) < _MOST_NAMES
            )
            if isinstance(outcome.encoded, BadRow):
                if isinstance(outcome.encoded, NoRoom):
                    raise Refused(f"{place} {outcome.encoded}.")
                if self.options.strict:
                    raise Refused(f"{place} {outcome.encoded}. To skip such rows, add --strict false.")
                broken, first_broken = broken + 1, first_broken or f"{place} {outcome.encoded}."
                continue
            for encoded in outcome.encoded:
                if encoded.is_estimate:
                    writer.add_untokenised(encoded.length, outcome.origin)
                    untokenised_over = self.options.max_length
                for index, (ids, labels) in enumerate(encoded.rows):
                    extras = encoded.extras[index] if encoded.extras else Extras()
                    extras = extras._replace(preamble=encoded.preamble, prompt=outcome.prompt)
                    writer.add(ids, labels, 0 if index else encoded.length, *outcome.origin, extras)
            layouts.update([outcome.layout] if outcome.layout else [])
            unused.update(key for key in outcome.unused if key in unused or len(unused) < _MOST_NAMES)
            notes.update(outcome.notes)
            firsts |= {note: place for note in outcome.notes if note not in firsts}
        if not layouts:
            why = first_broken or next((f"Its rows {x}." for x in notes if "left out" in x), "")
            raise Refused(f"{self.name} has no usable rows. {why or 'Check that it is the right file.'}")
        notices = []
        if broken:
            notices.append(f"Skipped {counted(broken, 'broken row')}. The first: {first_broken}")
        if unused:
            notices.append(f"Keys of {self.name} that are not trained on: {', '.join(sorted(unused))}.")
        notices += [f"Rows that {note}: {count:,}, first at {firsts[note]}." for note, count in sorted(notes.items())]
        return {
            "files": self.records.units,
            "records": records,
            "paths": sorted({str(file.path) for file in self.files}),
            "layouts": layouts,
            "columns": sorted(columns),
            "skipped": broken,
            "untokenised_over": untokenised_over,
            "notices": notices + list(dict.fromkeys(self.records.notes)),
        }

    def _until_too_much_is_over(self, outcomes: Generator[_Outcome, None, None]) -> Iterator[_Outcome]:
        limit, tokens, longest = self.options.max_length, 0, (0, False, "")
        with closing(outcomes):
            for count, outcome in enumerate(outcomes, 1):
                rows = outcome.encoded if self._stops_early and isinstance(outcome.encoded, list) else []
                for encoded in (encoded for encoded in rows if limit and encoded.length > limit):
                    longest = max(longest, (encoded.length, encoded.is_estimate, self._place(outcome)))
                    if (tokens := tokens + encoded.length) > _MOST_TOKENS_OVER:
                        raise Refused(
                            f"Stopped reading after {counted(count, 'row')}, for those over max_length {limit}; "
                            f"{over_length_advice(*longest, can_delete=True)} `longspan data` shows all lengths."
                        )
                yield outcome

    def _outcomes(self) -> Generator[_Outcome, None, None]:
        """In the files' order. Threads are enough: the tokenizer, where the time goes, works outside Python's lock."""
        threads = self.options.dataset_num_proc or min(8, os.cpu_count() or 1)
        pending: deque[tuple[Future[list[_Outcome]], int]] = deque()
        with ThreadPoolExecutor(threads, "longspan-tokens") as pool:
            try:
                for chunk, size in _chunks(self.records.examples(read=self._format.read)):
                    while pending and (len(pending) > 2 * threads or size + sum(x for _, x in pending) > _IN_FLIGHT):
                        yield from pending.popleft()[0].result()
                    pending.append((pool.submit(lambda each: list(map(self._outcome, each)), chunk), size))
                while pending:
                    yield from pending.popleft()[0].result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _outcome(self, found: Found) -> _Outcome:
        origin, _, reading, (_, spelled), notes = found
        if not isinstance(reading, Reading):
            return _Outcome(origin, reading or [], columns=spelled, notes=notes)
        try:
            encoded = list(self._format.encode(self.encoder, reading, notes))
        except BadRow as error:  # without its traceback, which would keep the text in memory
            return _Outcome(origin, type(error)(str(error)), columns=spelled)
        return _Outcome(origin, encoded, reading.layout, spelled, reading.unused, notes, prompt_hash(reading.example))

    def _place(self, outcome: _Outcome) -> str:
        file, number, _, question = outcome.origin
        return self.records.place(file, number, question)


def _version_of(path: Path) -> _Version:
    with File(path, str(path)).raw() as stream:
        modified = os.fstat(stream.fileno()).st_mtime_ns
        return _Version(hashlib.file_digest(stream, "sha256").hexdigest(), modified)


@cache
def _code_identity() -> list[str]:
    root = Path(__file__).parents[1]
    sources = sorted(x for name in ("batch", "dataset", "objectives", "options") for x in (root / name).rglob("*.py"))
    return [*(_version_of(path).digest for path in sources), version("transformers"), version("tokenizers")]


def _chunks(examples: Iterable[Found]) -> Iterator[tuple[list[Found], int]]:
    chunk, size = [], 0
    for found in examples:
        chunk.append(found)
        size += found.size
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_SIZE:
            yield chunk, size
            chunk, size = [], 0
    if chunk:
        yield chunk, size
