"""Finds the text inside lists and objects: to make a document of it, or to notice that it would be lost."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.values import are_parts, as_structure, as_text, is_blank, plain_name, rows_of

_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_SENTENCE_ENDS, _QUESTION_MARKS = (".", "!", "\u3002", "\uff01"), ("?", "\uff1f")
_LONG_SENTENCE, _SHORT_SENTENCE, _MANY_WORDS = 8, 3, 40  # words
_LONGEST_LABEL, _LONG_TEXT = 300, 1000  # characters
# The last word of a key says what its value is, as in `paragraph_text` and `section_name`.
_BODIES = {
    "text",
    "texts",
    "content",
    "contents",
    "body",
    "passage",
    "paragraph",
    "paragraphs",
    "sentences",
    "utterance",
}
_HEADINGS = {"title", "heading", "name", "sections"}
_BOOKKEEPING = {
    "id",
    "idx",
    "index",
    "docid",
    "uid",
    "pid",
    "score",
    "rank",
    "type",
    "start",
    "end",
    "offset",
    "tokens",
}
_SPEAKERS = ("speaker", "role")


def as_document(value: Any, what: str) -> str:
    """Return all text of a value in its order: a list of passages, of titled sections or of speakers' turns."""
    if isinstance(value, dict | list) and not _is_content(value):
        if not (text := _flat(value, "\n\n")):
            raise BadRow(f"has no text in {what}. Give a string")
        return text
    return as_text(value, what)


def _is_content(value: Any) -> bool:
    """Whether the value is a message's content in parts. A passage may have a `type` too, such as "table"."""
    return are_parts(value) and all(re.search("text|image|video|audio", str(x["type"])) and len(x) < 3 for x in value)


def _flat(value: Any, between: str) -> str:
    if isinstance(value, dict):
        is_columns = any(_kind(key) in _BODIES | _HEADINGS for key in value)
        return _flat(rows, between) if is_columns and (rows := rows_of(value)) is not value else _flat_object(value)
    if not isinstance(value, list):
        return "" if is_blank(value) else as_text(value, "a document")
    if _is_table(value):
        return "\n".join(f"| {' | '.join(_flat(cell, ' ') for cell in row)} |" for row in value)
    parts = list(filter(None, (_flat(each, "\n") for each in value)))
    if between == "\n" and all(isinstance(each, str) for each in value) and all(x[0] == " " for x in parts[1:]):
        return "".join(parts)  # sentences that each keep the space before them
    return between.join(parts)


def _is_table(rows: list[Any]) -> bool:
    """Whether the rows are equally long lists of cells. Lists of sentences are paragraphs."""
    if len(rows) < 2 or not all(isinstance(row, list) and len(row) == len(rows[0]) > 1 for row in rows):
        return False
    return not any(isinstance(x, dict | list) or str(x).endswith(_SENTENCE_ENDS) for x in rows[0])


def _flat_object(value: dict[Any, Any]) -> str:
    """A passage's ids, scores and flags are left out. An object with no body, such as a table's row, keeps all."""
    is_passage = any(_kind(key) in _BODIES for key in value)
    speaker = next((key for key in value if _kind(key) in _SPEAKERS and is_passage), None)
    headings, lines = list[str](), list[str]()
    for key, each in value.items():
        kind, text = _kind(key), _flat(each, "\n")
        if kind in _BODIES:
            lines.append(f"{_flat(value[speaker], ' ')}: {text}" if speaker and text else text)
        elif kind in _HEADINGS and is_passage:
            (headings if isinstance(each, str) else lines).append(text)
        elif text and key != speaker and not (is_passage and (kind in _BOOKKEEPING or isinstance(each, bool))):
            lines.append(f"{key}: {text}")
    return "\n".join(filter(None, headings + lines))


def _kind(key: Any) -> str:
    return plain_name(str(key)).rpartition("_")[2]


def lost_text(key: str, value: Any, kept: Sequence[str]) -> str | None:
    """Return a text from `value` that none of the texts in `kept` has, or None.

    A sentence counts as text, and so do many shorter phrases. An id, a category or a title does not.
    """
    words, everything, at = 0, None, 0
    for text in _texts(key, as_structure(value)):
        count = len(_WORD.findall(text[:_LONG_TEXT]))
        is_sentence = count >= (_SHORT_SENTENCE if text.endswith(_SENTENCE_ENDS) else _LONG_SENTENCE)
        is_text = is_sentence or text.endswith(_QUESTION_MARKS) or len(text) > _LONG_TEXT
        if is_text or count > 1:
            everything = everything or "\n".join(kept)
            # The sentences of a copy come in order, so a search from the last one takes linear time.
            if (found := everything.find(text, at)) >= 0 or (found := everything.find(text)) >= 0:
                at = found
            elif is_text or (words := words + count) >= _MANY_WORDS:
                return text
    return None


def may_be_text(key: str, value: Any) -> bool:
    """Whether the value has letters, and its key does not say that it is an id or a label."""
    return isinstance(value, str) and any(map(str.isalpha, value)) and _kind(key) not in (*_BOOKKEEPING, *keys.LABELS)


def _texts(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) > _LONGEST_LABEL or _kind(key) not in keys.LABELS:
            yield value.strip()
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _texts(str(name), each)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(key, each)


def strings_in(value: Any) -> list[str]:
    """Return every string inside a list or an object."""
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in strings_in(each)]
    return [value] if isinstance(value, str) else []
