"""Preference data as `eval` reads it: each prompt with its better reply as the expected answer."""

from collections.abc import Mapping
from typing import Any

from longspan.dataset.reading import keys
from longspan.dataset.reading.layouts import LeftOut, Reading, read_example
from longspan.dataset.row_format import RowFormat
from longspan.objectives.records import read_preference


def read_preferred(record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
    """Read a pair as its chosen reply, and leave out a reply that is marked as bad. Other records are as in `sft`."""
    if record.keys().isdisjoint((*keys.PAIRED, *keys.VERDICTS)):
        return read_example(record, spelled, wants_text=True)
    reading = read_preference(record, spelled, takes_verdicts=True)
    if (chosen := reading.replies[0]) is None:
        raise LeftOut("A row is left out because its reply is marked as bad.")
    return reading._replace(example=chosen, replies=())


class PreferredReplies(RowFormat):
    def identity(self) -> list[Any]:
        return ["preferred replies"]

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        return read_preferred(record, spelled)
