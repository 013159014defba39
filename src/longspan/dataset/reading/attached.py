"""Puts the text of the files that a record names into the record, so that any layout can have them as its document."""

import re
from collections.abc import Sequence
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
from longspan.dataset.reading.pictures import has_pictures
from longspan.dataset.reading.prose import strings_in
from longspan.dataset.reading.traces import transcript_turns
from longspan.dataset.reading.values import as_structure, as_text, file_names, is_blank, is_media, names_file
from longspan.dataset.sources.named import DocumentFolder, Missing, allowed_folder
from longspan.dataset.visuals.media import followed_by
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

_ASKED = {*keys.QUESTIONS, *keys.ANSWERS, *keys.PAIRED}
_FILE_WORDS = {"file", "files", "filename", "document", "doc", "contract", "pdf", "attachment"}  # as in "Contract file"
_TITLED = ("document", "doc", "contract", "report")  # keys whose cell may be a file's name without its extension
_SHORTEST_EXCERPT = 200  # characters. A shorter text beside a file may be only the document's title


def name_files(files: Sequence[File], options: DatasetOptions, most: int = 1000) -> bool:
    """Whether the rows in these files name documents or images. It looks at the first `most` rows of each."""
    columns = Columns(options.columns)
    with collected(), suppress(Refused):  # reading the rows gives these notices and errors in their turn
        for file in files:
            folder = DocumentFolder(allowed_folder(file, options), options)
            for record in islice(read_records(file, options.dataset_encoding, columns.is_known), most):
                with suppress(BadRow):
                    for given, _ in each_question(Named(*columns.apply(record.read())), columns):
                        naming = _naming_keys(given, folder)
                        if has_pictures(given) or any(x not in keys.CORPUS or given.keys() & _ASKED for x in naming):
                            return True
    return False


def with_documents(named: Named, folder: DocumentFolder) -> tuple[Named, str]:
    """Return the record with its files' text in place of their names, and that text."""
    if names_file(named.given.get(keys.TEACHER_PROMPT)):
        alone = Named({"file": named.given[keys.TEACHER_PROMPT]}, {"file": Fields(*named).name(keys.TEACHER_PROMPT)})
        named = named._replace(given=named.given | {keys.TEACHER_PROMPT: with_documents(alone, folder)[1]})
    given, fields = named.given, Fields(*named)
    if not (naming := _naming_keys(given, folder)):
        _check_no_file_is_lost(fields, folder)
        return named, ""
    paths = {}
    for key in naming:
        for name in _names(given[key], fields.name(key), folder):
            try:
                path = folder.find(name)
                paths[path] = folder.text(path)
            except BadRow as error:
                is_missing = isinstance(error, Missing)
                if is_missing and key in keys.CORPUS and given.keys().isdisjoint(_ASKED):
                    return named, ""  # a corpus may have a text that only looks like a file's name
                drop = f". If the row does not need it, drop it with {fields.flag({key: DROPPED})}" * is_missing
                raise BadRow(f"names {name[:200]} in `{fields.name(key)}`, which {error}{drop}") from None
    document, rest = under_names(list(paths.items())), {key: x for key, x in given.items() if key not in naming}
    if naming[0] not in keys.DOCUMENTS and _holds(rest, document):  # the key only says where that text came from
        return named, ""
    if chats := _chats(rest):
        return named._replace(given=rest | {key: _before_question(document, x) for key, x in chats.items()}), document
    return Named(rest | {"document": document}, named.spelled | {"document": fields.name(naming[0])}), document


def _naming_keys(given: dict[str, Any], folder: DocumentFolder) -> list[str]:
    """Return the keys whose files are the record's document.

    If the record has a document of its own, a key such as `path` only says where that came from.
    """
    own = _own_documents(given)
    if "input_ids" in given or not all(_is_name(key, given[key], folder) for key in own):
        return []
    return own or [key for key, value in given.items() if _is_file_key(key, value)]


def _own_documents(given: dict[str, Any]) -> list[str]:
    is_asked = any(key in given for key in keys.QUESTIONS if key != "instruction")
    return [
        key for key, x in given.items() if (key in keys.DOCUMENTS or (key == "input" and is_asked)) and not is_blank(x)
    ]


def _is_name(key: str, value: Any, folder: DocumentFolder) -> bool:
    is_title = key in _TITLED and isinstance(value, str) and bool(re.fullmatch(r"[^\n]{0,199}[^\n.?!]", value))
    return names_file(value) or (is_title and folder.version(value.strip()) is not None)


def _is_file_key(key: str, value: Any) -> bool:
    if not isinstance(value, str | list) or is_blank(value) or (is_media(key, value) and not names_file(value)):
        return False
    return key in keys.FILES or (not _FILE_WORDS.isdisjoint(re.findall("[a-z]+", key)) and names_file(value))


def _check_no_file_is_lost(fields: Fields, folder: DocumentFolder) -> None:
    """Refuse a question without a document of any length, if the record has a file that seems to be meant as one."""
    given, own = fields.given, _own_documents(fields.given)
    if given.keys().isdisjoint(_ASKED) or fields.has(("input_ids", *keys.TURNS)):
        return
    if not own and (lost := next((key for key in keys.FILES if given.get(key, 0) in ("", None)), None)):
        raise BadRow(
            f"has an empty `{fields.name(lost)}`, so the model would have to answer without a document. "
            f"Name the file in every row, or if no row needs one drop it with {fields.flag({lost: DROPPED})}"
        )
    if folder.options.ignore_unused_text or any(len(str(given[key])) >= _SHORTEST_EXCERPT for key in own):
        return
    for key, value in fields.left.items():
        if (
            key not in (*_ASKED, *own, "input")
            and isinstance(value, str)
            and names_file(value)
            and folder.version(value)
        ):
            as_file = fields.flag({key: "file"} | dict.fromkeys(own, DROPPED))
            raise BadRow(
                f"has {fields.shown(key)}, a document that would not be in the prompt. To put it there, add {as_file}. "
                f"If it only says where the row came from, drop it with {fields.flag({key: DROPPED})}"
            )


def _names(value: Any, key: str, folder: DocumentFolder) -> list[str]:
    """Return the names in a list, or in a cell that has one name or several, as in "a.pdf; b.pdf"."""
    if isinstance(value := as_structure(value), list):
        return [as_text(each, f"`{key}`").strip() for each in value]
    return file_names(as_text(value, f"`{key}`"), folder.has)


def _holds(given: dict[str, Any], document: str) -> bool:
    """Whether the record already has the document's words, in its prompt or as its answer."""
    texts = [text for text in strings_in(given) if len(text) > len(document) / 2]
    return bool(texts) and any(" ".join(document.split()) in " ".join(text.split()) for text in texts)


def _chats(given: dict[str, Any]) -> dict[str, list[Message]]:
    """Return the turns under each key that holds a conversation from its beginning."""
    found: dict[str, list[Message]] = {}
    for key in given.keys() & {*keys.TURNS, *keys.QUESTIONS, *keys.PAIRED, "input"}:
        value = given[key]
        turns = read_turns(value, key) if are_turns(value) else transcript_turns(value, key in keys.QUESTIONS)
        found |= {key: turns} if any(role_of(turn) == "user" for turn in turns) else {}
    return found


def _before_question(document: str, turns: list[Message]) -> list[Message]:
    at = next(at for at, turn in enumerate(turns) if role_of(turn) == "user")
    content, first = turns[at].get("content"), followed_by(document, "")
    joined = [first, *content] if isinstance(content, list) else first + as_text(content, f"message {at + 1}")
    return [*turns[:at], turns[at] | {"content": joined}, *turns[at + 1 :]]
