"""Tokenises one source into the cache, on several threads, in bounded memory. No record is dropped silently."""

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
from longspan.batch.visual import Visual
from longspan.dataset.cache import Entry, Extras, Writer
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded, Ids
from longspan.dataset.formats.documents import converters_identity
from longspan.dataset.formats.files import File
from longspan.dataset.oversize import NoRoom, over_length_advice
from longspan.dataset.reading.layouts import Reading, prompt_hash
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.reading.records import Found, Origin, Records
from longspan.dataset.row_format import RowFormat
from longspan.dataset.visuals.media import Media, content_hash
from longspan.dataset.visuals.vision import as_layout, pixels_of
from longspan.options.images import view_of
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify
from longspan.utils.text import counted

_CHUNK_ROWS, _CHUNK_SIZE = 64, 2**16  # a thread's job ends at this many records or this many characters
_IN_FLIGHT = 2**24  # the most characters that all threads hold together, unless one record is larger
_MOST_NAMES = 50  # the most column names that are remembered for messages
_MOST_TOKENS_OVER = 2**20  # reading stops once rows that will be refused have this many tokens (seconds of work)


class _Version(NamedTuple):
    digest: str
    modified: int  # the file's modification time, which reveals an edit that was undone again


class _Outcome(NamedTuple):
    origin: Origin
    encoded: list[Encoded] | BadRow
    layout: str = ""
    columns: Iterable[str] = ()
    unused: Iterable[str] = ()
    notices: Iterable[str] = ()  # collected while this example was read and encoded
    prompt: int = 0
    document: Ids | None = None  # the tokens that other rows may have too


class Tokeniser:
    def __init__(self, records: Records, encoder: Encoder, row_format: RowFormat, stops_early: bool = False) -> None:
        """With `stops_early`, a source is refused before its end once its rows over `max_length` hold 2**20 tokens."""
        self.records, self.encoder, self._format, self._stops_early = records, encoder, row_format, stops_early
        self.name, self.files, self.options = records.name, records.files, records.options

    def key(self) -> str:
        """Return the cache key: a hash of the files' content, the tokenizer, the template, the options and our code."""
        options = self.options
        facts: list[Any] = [sorted((str(path), each.digest) for path, each in self._versions.items())]
        facts += [[(file.name, file.sheet) for file in self.files], self.encoder.identity(), _code_identity()]
        facts += [self.name.sample, self.name.sample and options.seed_of_data, options.strict, options.dataset_encoding]
        facts += [list((options.columns or {}).items()), self.records.is_joined and self.name.place]
        facts += [self._format.identity(), list(map(str, self.records.allowed_folders)), converters_identity()]
        facts += [self.records.is_joined and [options.split_dataset_ratio, options.seed_of_data]]
        facts += [view_of(options)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def can_use(self, entry: Entry) -> bool:
        """Whether a cached entry suits this `max_length`, and the files that its rows name are unchanged.

        Rows that were too long to tokenise may fit a greater `max_length`.
        """
        is_suited = (self.options.max_length or math.inf) <= (entry.about["untokenised_over"] or math.inf)
        if entry.about["visuals"] and entry.about["vision"] != self.encoder.vision.identity():
            return False
        embedded = (Media(*media) for media, *_ in entry.about["visuals"] if Media(*media).is_embedded)
        return is_suited and self.records.has_named_versions(entry.about["named"]) and all(map(_is_kept, embedded))

    def visuals_of(self, entry: Entry) -> list[Visual]:
        return [
            self.encoder.vision.visual(Media(*media), {x: as_layout(y) for x, y in layout.items()}, range(tokens))
            for media, layout, tokens in entry.about["visuals"]
        ]

    def build(self, writer: Writer) -> dict[str, Any]:
        versions = self._versions
        try:
            with collected() as notices:  # stored with the tokens, so that a cache hit can give them again
                return self._build(writer) | {"notices": notices}
        except MemoryError:
            raise Refused(f"Out of memory while reading {self.name}. Divide its longest rows.") from None
        finally:  # also after an error, whose real cause may be a file that is still being written
            for path, before in versions.items():
                if _version_of(path) != before:
                    raise Refused(f"{path} changed while it was being read. Run again when it is complete.")

    @cached_property
    def _versions(self) -> dict[Path, _Version]:
        """Each file's hash and modification time, from when the cache key was computed."""
        return {path: _version_of(path) for path in {file.path for file in self.files}}

    def _build(self, writer: Writer) -> dict[str, Any]:
        layouts, unused, counts, columns = Counter[str](), Counter[str](), Counter[str](), set[str]()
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
                    length, shown = 0 if index else encoded.length, encoded.visuals
                    document = ids[shown[0].tokens.start : shown[-1].tokens.stop] if shown else outcome.document
                    writer.add(ids, labels, length, outcome.origin, extras, document, shown)
            layouts.update([outcome.layout] if outcome.layout else [])
            unused.update(key for key in outcome.unused if key in unused or len(unused) < _MOST_NAMES)
            counts.update(outcome.notices)
            firsts |= {notice: place for notice in outcome.notices if notice not in firsts}
        if not layouts:
            why = first_broken or next((notice for notice in counts if "left out" in notice), "")
            raise Refused(f"{self.name} has no usable rows. {why or 'Check that it is the right file.'}")
        if broken:
            notify(f"Skipped {counted(broken, 'broken row')}. The first: {first_broken}")
        if unused:
            notify(f"Keys of {self.name} that are not trained on: {', '.join(sorted(unused))}.")
        notify(*(_with_count(notice, count, firsts[notice]) for notice, count in sorted(counts.items())))
        named = self.records.named_versions()
        return {
            "named": named,
            "visuals": list(map(_described, writer.visuals)),
            "vision": self.encoder.vision.identity() if writer.visuals else None,
            "files": self.records.units,
            "records": records,
            "paths": sorted({str(file.path) for file in self.files} | {found[0] for *_, found in named if found}),
            "layouts": layouts,
            "columns": sorted(columns),
            "skipped": broken,
            "untokenised_over": untokenised_over,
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
                            f"Stopped reading after {counted(count, 'row')}, because some are over max_length {limit}; "
                            f"{over_length_advice(*longest, can_delete=True)} `longspan data` shows all lengths."
                        )
                yield outcome

    def _outcomes(self) -> Generator[_Outcome, None, None]:
        """Yield each example's outcome in file order.

        Threads suffice: most time is in the tokenizer, without the GIL.
        """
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
        origin, _, reading, (_, spelled), of_reading = found
        if not isinstance(reading, Reading):
            return _Outcome(origin, reading or [], columns=spelled, notices=of_reading)
        try:
            if isinstance(reading.example, Conversation) and reading.example.media:
                self._format.check_visuals()
            with collected() as of_encoding:  # in the worker thread, which does not inherit the build's listener
                encoded = list(self._format.encode(self.encoder, reading))
        except BadRow as error:  # copy it without its traceback, which would keep the text in memory
            return _Outcome(origin, type(error)(str(error)), columns=spelled)
        notices, prompt = {*of_reading, *of_encoding}, prompt_hash(reading.example)
        shared = reading.example.document if isinstance(reading.example, Conversation) else ""
        document = self.encoder.documents.ids(shared) if shared else None
        return _Outcome(origin, encoded, reading.layout, spelled, reading.unused, notices, prompt, document)

    def _place(self, outcome: _Outcome) -> str:
        file, number, _, question = outcome.origin
        return self.records.place(file, number, question)


def _with_count(notice: str, rows: int, first: str) -> str:
    """Add "(3 rows, the first at a.jsonl line 7)" to the first sentence of a notice about one row."""
    finding, _, advice = f"{notice} ".partition(". ")
    return f"{finding} ({counted(rows, 'row')}, {'the first ' if rows > 1 else ''}at {first}). {advice}".rstrip()


def _described(visual: Visual) -> list[Any]:
    """Return a visual as JSON values, from which `Tokeniser.visuals_of` makes it again."""
    return [pixels_of(visual).media, {name: x.tolist() for name, x in visual.layout.items()}, len(visual.tokens)]


def _is_kept(media: Media) -> bool:
    """Whether the cache still has an embedded image. This use delays its expiry. Raises `OSError` if it is gone."""
    os.utime(media.path)
    return content_hash(Path(media.path)) == media.content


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
