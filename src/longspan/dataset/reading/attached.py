"""Puts the text of the files that a record names into the record, so that any layout can have them as its document."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.formats.documents import under_names
from longspan.dataset.formats.files import File
from longspan.dataset.formats.read import read_records
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import DROPPED, Columns
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.messages import Message, are_turns, read_turns, role_of
from longspan.dataset.reading.nested import Named, each_question
from longspan.dataset.reading.values import as_structure, as_text, is_blank, is_media, names_file
from longspan.dataset.sources.named import DocumentFolder, Missing
from longspan.options.schema import DataOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

_COPY = 0.8  # a conversation that has this share of a file's distinct words already holds that file
_ASKED = {*keys.QUESTIONS, *keys.ANSWERS, *keys.PAIRED}


def name_files(files: Sequence[File], options: DataOptions, most: int = 1000) -> bool:
    """Whether the rows in these files name documents. Only the first `most` rows of each file are looked at."""
    columns = Columns(options.columns)

    def records() -> Iterator[Named]:
        for file in files:
            for record in islice(read_records(file, options.dataset_encoding, columns.is_known), most):
                with suppress(BadRow):
                    yield from each_question(Named(*columns.apply(record.read())), columns)

    with collected(), suppress(Refused):  # reading the rows gives these notices and errors in their turn
        return any(
            key not in keys.CORPUS or x.given.keys() & _ASKED for x in records() for key in _naming_keys(x.given)
        )
    return False


def with_documents(named: Named, folder: DocumentFolder) -> tuple[Named, int]:
    """Return the record with its files' text in place of their names, and the length of that text."""
    given, fields = named.given, Fields(*named)
    if not (naming := _naming_keys(given)):
        _check_no_name_is_lost(fields)
        return named, 0
    paths = {}
    for key in naming:
        for name in _names(given[key], fields.name(key), folder):
            try:
                path = folder.find(name)
                paths[path] = folder.text(path)
            except BadRow as error:
                is_missing = isinstance(error, Missing)
                if is_missing and key in keys.CORPUS and given.keys().isdisjoint(_ASKED):
                    return named, 0  # a corpus may have a text that only looks like a file's name
                drop = f". If the row does not need it, drop it with {fields.flag({key: DROPPED})}" * is_missing
                raise BadRow(f"names {name[:200]} in `{fields.name(key)}`, which {error}{drop}") from None
    document, rest = under_names(list(paths.items())), {key: x for key, x in given.items() if key not in naming}
    if turns := _turns_key(rest):
        return named._replace(given=rest | {turns: _before_question(document, read_turns(rest[turns], turns))}), len(
            document
        )
    return Named(rest | {"document": document}, named.spelled | {"document": fields.name(naming[0])}), len(document)


def _naming_keys(given: dict[str, Any]) -> list[str]:
    """Return the keys whose files are the record's document.

    If the record has a document of its own, a key such as `path` only says where that came from.
    """
    is_asked = any(key in given for key in keys.QUESTIONS if key != "instruction")
    own = [
        key for key, x in given.items() if (key in keys.DOCUMENTS or (key == "input" and is_asked)) and not is_blank(x)
    ]
    if "input_ids" in given or not all(names_file(given[key]) for key in own):
        return []
    return own or [key for key, x in given.items() if key in keys.FILES and not is_blank(x) and not is_media(key, x)]


def _check_no_name_is_lost(fields: Fields) -> None:
    lost = next((key for key in fields.given if key in keys.FILES and is_blank(fields.given[key])), None)
    if lost and not fields.has({*keys.DOCUMENTS, *keys.TURNS, *keys.FILES, "input_ids"}):
        raise BadRow(
            f"has an empty `{fields.name(lost)}`, so the model would have to answer without a document. "
            f"Name the file in every row, or if no row needs one drop it with {fields.flag({lost: DROPPED})}"
        )


def _names(value: Any, key: str, folder: DocumentFolder) -> list[str]:
    """Return the names in a list, or in a cell that has one name or several, as in "a.pdf; b.pdf"."""
    if isinstance(value := as_structure(value), list):
        return [as_text(each, f"`{key}`").strip() for each in value]
    whole = as_text(value, f"`{key}`").strip()
    parts = list(filter(None, map(str.strip, re.sub(r"(\.[A-Za-z]{2,8}) *[;,|]", r"\1\n", whole).splitlines())))
    return [whole] if len(parts) < 2 or folder.version(whole) else parts


def _turns_key(given: dict[str, Any]) -> str | None:
    return next((key for key in (*keys.TURNS, *keys.QUESTIONS, "input") if are_turns(given.get(key))), None)


def _before_question(document: str, turns: list[Message]) -> list[Message]:
    """Put the document before the first user message, unless the conversation already holds its text."""
    words = set(re.findall(r"\w+", document[: 2**14]))
    prompts = " ".join(str(turn.get("content")) for turn in turns if role_of(turn) != "assistant")
    if len(prompts) > len(document) / 2 and len(words & set(re.findall(r"\w+", prompts))) >= _COPY * len(words):
        return turns
    if (at := next((at for at, turn in enumerate(turns) if role_of(turn) == "user"), None)) is None:
        raise BadRow("names a file, and has no user message to put it in. Add the question")
    content, first = turns[at].get("content"), f"{document}\n\n"
    joined = [first, *content] if isinstance(content, list) else first + as_text(content, f"message {at + 1}")
    return [*turns[:at], turns[at] | {"content": joined}, *turns[at + 1 :]]
