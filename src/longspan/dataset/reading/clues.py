"""Checks on a record that depend on the other records of its source.

A table of mixed layouts gives every row every column. So `{"text": "…", "question": null}` can mean two things. If the
table's other rows keep their documents in another column, it is plain text. If they keep them in `text`, it is a
document whose question was lost. A clue is a fact of that kind, which some record shows about its source.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

QUESTIONS = "some row asks a question"
FIRST_OPTION = "some row has the answer 0"


def documents_in(key: str) -> str:
    return f"some question has its document in {key}"


def plain_text_in(key: str) -> str:
    return f"some row has plain text in {key}"


class Doubt(NamedTuple):
    """A condition on a record: it is valid only if its source shows the `needed` clue and not the `barred` clue."""

    problem: str  # the error and its remedy, worded as for `BadRow`
    needed: str | None = None
    barred: str | None = None
    spoils_source: bool = False  # refuse the whole source, even with --strict false

    def is_met(self, shown: Set[str]) -> bool:
        return (not self.needed or self.needed in shown) and self.barred not in shown


@dataclass
class Clues:
    """The clues that one record shows about its source, and the conditions under which the record is valid."""

    shown: set[str] = field(default_factory=set)
    doubts: list[Doubt] = field(default_factory=list)
    lost_text: str | None = None  # the error, if the record holds text that its example lacks
