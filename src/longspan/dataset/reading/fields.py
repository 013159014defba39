"""Tracks which keys of a record its layout has read, and refuses the record if an important key is left over."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.clues import Clues
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.marks import looks_like_mark
from longspan.dataset.reading.messages import are_turns
from longspan.dataset.reading.prose import as_document, lost_text, may_be_text
from longspan.dataset.reading.tools import are_tools
from longspan.dataset.reading.values import (
    as_structure,
    as_text,
    is_broken_list,
    is_empty,
    is_media,
    plain_name,
    preview,
    rows_of,
)
from longspan.utils.text import some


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
        self._inner: list[tuple[str, Any]] = []  # unread entries of objects that were read, by their paths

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

    def leave(self, key: str, entries: dict[str, Any]) -> None:
        """Record the entries of `key`'s object that were not read."""
        self._inner += [(f"{self.name(key)}.{name}", value) for name, value in entries.items()]

    def text(self, key: str) -> str:
        value = self.take(key)
        if self.is_called(key, keys.DOCUMENT_LISTS):
            value = as_structure(value)
        if key in keys.QUESTIONS and isinstance(value, dict) and "text" in value:
            self.leave(key, {name: each for name, each in value.items() if name != "text"})
            value = value["text"]
        is_texts = isinstance(value, list) and all(isinstance(part, str) for part in value)
        return (as_document if is_texts or key in (*keys.DOCUMENTS, "input") else as_text)(value, f"`{self.name(key)}`")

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
                    f"has {self.shown(key)}, a picture, video or sound that the model would never see. Pictures belong "
                    f"in `images`. If the row makes sense without it, drop it with {self.flag({key: DROPPED})}"
                )

    def check_no_question_is_left(self) -> None:
        """An answer without a question suggests that the question is under an unknown key, however short it is."""
        for key, value in self.left.items():
            if key not in keys.KNOWN and may_be_text(key, value):
                self.clues.lost_text = (
                    f"has an answer and no question. If {self.shown(key)} is the question, add "
                    f"{self.flag({key: 'question'})}. If not, drop it with {self.flag({key: DROPPED})}"
                )

    def check_left_over(self, kept: Sequence[str]) -> None:
        """Refuse the record if a key that was not read would change what is trained. `kept` is the example's text."""
        row = f"which a row of {' + '.join(self.taken)} would leave out"
        for key, given in self.left.items():
            value = as_structure(given)
            for is_found, what, remedy in _MUST_NOT_BE_LOST:
                if is_found(key, value):
                    raise BadRow(
                        f"has {self.shown(key)}, {what}, {row}. {remedy}, or drop it with {self.flag({key: DROPPED})}"
                    )
        for key, value in [*self.left.items(), *self._inner]:
            if text := lost_text(key, value, kept):
                remedy = f"Give it a role (context, question, answer or reasoning) as in {self.flag({key: 'context'})}"
                if not set(self.taken).isdisjoint(keys.TURNS):
                    remedy = "Move it into a message"
                self.clues.lost_text = (
                    f"has text in `{self.name(key)}` ({preview(text)}), {row}. "
                    f"{remedy}, or drop it with {self.flag({key: DROPPED})}"
                )
                return


def _is_absent(key: str, value: Any) -> bool:
    """Whether a value is empty. That includes an empty list of questions that a CSV cell spells as "[]"."""
    return is_empty(value) or (key in (*keys.QUESTION_SETS, *keys.QUESTION_LISTS) and is_empty(as_structure(value)))


# Unread keys that would change what is trained, even if they hold little text or none. Each entry has a test of the key
# and its value, a description and a remedy.
_MUST_NOT_BE_LOST: list[tuple[Callable[[str, Any], bool], str, str]] = [
    (lambda key, _: key in keys.PAIRED, "preference data", "Use `longspan rlhf`, train on the preferred reply alone"),
    (lambda _, value: is_broken_list(value), "a list that cannot be read", "Save the table as JSONL or Parquet"),
    (lambda key, _: key in keys.CONTENT, "a part of an example", "Move its text into those keys"),
    (looks_like_mark, "a mask", "Give a 0 or 1 for each turn as `loss_mask`"),
    (lambda _, value: are_tools(value), "tool schemas", "Call it `tools`"),
    (lambda _, value: are_turns(value), "a conversation", "Move its turns into those keys"),
    (lambda _, value: _has_questions(value), "further questions", "List objects with `question` and `answer` as `qas`"),
]


def _has_questions(value: Any) -> bool:
    rows = rows_of(value)
    objects = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
    return any(plain_name(str(key)) in ("question", "questions", "q") for row in objects for key in row)
