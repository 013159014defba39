"""What one record cannot tell by itself, and the other records of its source can.

A table of mixed layouts gives every row every column. `{"text": "…", "question": null}` is then plain text if the
table's questions have their documents in another column, and otherwise a document whose question was lost.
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
    """A record is right if its source shows what is `needed`, and not what is `barred`."""

    problem: str  # with its remedy, as a `BadRow` has it
    needed: str | None = None
    barred: str | None = None
    spoils_source: bool = False  # skipping this record would not mend it

    def is_met(self, shown: Set[str]) -> bool:
        return (not self.needed or self.needed in shown) and self.barred not in shown


@dataclass
class Clues:
    """Of one record."""

    shown: set[str] = field(default_factory=set)
    doubts: list[Doubt] = field(default_factory=list)
