"""Tracks which keys of a record its layout has read, and refuses the record if an important key is left over."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.clues import Clues
from longspan.dataset.reading.columns import DROPPED, plain_name
from longspan.dataset.reading.marks import looks_like_mark
from longspan.dataset.reading.messages import are_turns
from longspan.dataset.reading.tools import are_tools
from longspan.dataset.reading.values import (
    as_structure,
    as_text,
    is_broken_list,
    is_empty,
    is_media,
    names_document,
    preview,
)
from longspan.utils.text import some

_LONG_TEXT, _SENTENCE = 1000, 80  # characters
_THINKING_WORDS = {"reasoning", "thinking", "thought", "thoughts", "cot", "rationale"}


class Fields:
    def __init__(self, given: dict[str, Any], spelled: Mapping[str, str]) -> None:
        """`given` has normalised keys, and `spelled` maps them to the file's spelling."""
        self.given, self._spelled = given, spelled
        # Empty values count as absent, because a table gives every row every key. An empty `labels` list is the
        # exception: without labels, every token would be trained.
        self.left = {
            key: value for key, value in given.items() if not _is_absent(key, value) or (key, value) == ("labels", [])
        }
        self.taken: list[str] = []
        self.copies: list[str] = []  # keys that only repeat others
        self.clues = Clues()

    def name(self, key: str) -> str:
        return self._spelled.get(key, key)

    def shown(self, key: str) -> str:
        return f"`{self.name(key)}` ({preview(self.given[key])})"

    def is_called(self, key: str, names: Collection[str]) -> bool:
        """Whether the key has one of `names`, either in the file or after `--columns`."""
        return key in names or plain_name(self.name(key)) in names

    def flag(self, mapping: Mapping[str, str]) -> str:
        return f"--columns '{json.dumps({self.name(key): new for key, new in mapping.items()}, ensure_ascii=False)}'"

    def has(self, names: Collection[str]) -> bool:
        return any(key in names for key in self.left)

    def take(self, key: str | None) -> Any:
        if key is None or key not in self.left:
            return None
        self.taken.append(key)
        return self.left.pop(key)

    def set_aside(self, key: str) -> None:
        self.copies.append(self.name(key))
        del self.left[key]

    def text(self, key: str) -> str:
        value = self.take(key)
        parts = as_structure(value) if self.is_called(key, keys.DOCUMENT_LISTS) else value
        if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
            return "\n\n".join(parts)
        return as_text(value, f"`{self.name(key)}`")

    def one_of(self, names: Collection[str]) -> str | None:
        found = [key for key in self.left if key in names]
        if len(found) > 1:
            first, second = found[:2]
            joined = "" if first in keys.TURNS else f", or join them with {self.flag(dict.fromkeys(found, first))}"
            raise BadRow(
                f"is ambiguous: {self.shown(first)} and {self.shown(second)} have the same role. "
                f"Drop one with {self.flag({second: DROPPED})} or {self.flag({first: DROPPED})}{joined}"
            )
        return found[0] if found else None

    def unknown(self) -> BadRow:
        """Return the error for a record that matches no layout. It lists the keys, for the user to assign roles."""
        return BadRow(
            f"has no known layout. Its keys with a value: {some(list(map(self.shown, self.left)), 20) or 'none'}. "
            """Give each that is needed its role (context, question, answer or text): --columns '{"KEY": "ROLE"}'"""
        )

    def check_no_media(self) -> None:
        """Refuse the record if a key that was not read holds a picture, a video or a sound."""
        for key, value in self.left.items():
            if is_media(key, value):
                raise BadRow(
                    f"has {self.shown(key)}, a picture, video or sound. Only text is trained, so the model would never "
                    f"see it. If the row makes sense without it, drop it with {self.flag({key: DROPPED})}"
                )

    def check_left_over(self, used: int) -> None:
        """Refuse the record if a key that was not read looks important. `used` counts the characters that were read."""
        for key, given in self.left.items():
            left_over = _LeftOver(key, as_structure(given), used, self.taken)
            for is_found, what, remedy in _MUST_NOT_BE_LOST:
                if is_found(left_over):
                    raise BadRow(
                        f"has {self.shown(key)}, {what}, which a row of {' + '.join(self.taken)} would leave out. "
                        f"{remedy}, or drop it with {self.flag({key: DROPPED})}"
                    )


def _is_absent(key: str, value: Any) -> bool:
    """Whether a value is empty. That includes an empty list of questions that a CSV cell spells as "[]"."""
    return is_empty(value) or (key in (*keys.QUESTION_SETS, *keys.QUESTION_LISTS) and is_empty(as_structure(value)))


class _LeftOver(NamedTuple):
    key: str
    value: Any
    used: int
    taken: list[str]


def _has_document(found: _LeftOver) -> bool:
    return any(key in (*keys.DOCUMENTS, *keys.TURNS, "input") for key in found.taken)


def _is_document(found: _LeftOver) -> bool:
    return isinstance(found.value, str) and not _has_document(found) and len(found.value) > max(_LONG_TEXT, found.used)


def _is_file(found: _LeftOver) -> bool:
    return found.key in keys.FILES and not _has_document(found) and names_document(found.value)


def _is_reasoning(found: _LeftOver) -> bool:
    is_named = not _THINKING_WORDS.isdisjoint(found.key.split("_"))
    return is_named and len(found.value if isinstance(found.value, str) else str(found.value)) > _SENTENCE


def _has_questions(value: Any, is_inside: bool = False) -> bool:
    if isinstance(value, dict):
        is_asked = any(plain_name(str(key)) in ("question", "questions", "q") for key in value)
        return (is_asked and is_inside) or any(_has_questions(each, is_inside) for each in value.values())
    if isinstance(value, list):
        return any(_has_questions(each, True) for each in value[:3])
    return is_inside and isinstance(value, str) and value.rstrip().endswith(("?", "\uff1f"))


# Unread keys that would change what is trained. Each entry has a test, a description and a remedy.
_MUST_NOT_BE_LOST: list[tuple[Callable[[_LeftOver], bool], str, str]] = [
    (lambda x: x.key in keys.PAIRED, "preference data", "Use `longspan rlhf`, train on the preferred reply alone"),
    (lambda x: is_broken_list(x.value), "a list that cannot be read", "Save the table as JSONL or Parquet"),
    (lambda x: x.key in keys.CONTENT, "a part of an example", "Move its text into those keys"),
    (lambda x: looks_like_mark(x.key, x.value), "a mask", "Give a 0 or 1 for each turn as `loss_mask`"),
    (lambda x: are_tools(x.value), "tool schemas", "Call it `tools`"),
    (lambda x: are_turns(x.value), "a conversation", "Move its turns into those keys"),
    (lambda x: _has_questions(x.value), "further questions", "List objects with `question` and `answer` as `qas`"),
    (_is_reasoning, "reasoning", "Call it `reasoning`"),
    (_is_file, "a document's file, which is not opened", "Put its text in `document`"),
    (_is_document, "a long text", "Give it its role with --columns"),
]
