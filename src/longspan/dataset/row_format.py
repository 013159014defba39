"""The part of reading a data set that depends on the objective."""

from collections.abc import Iterable, Mapping
from typing import Any

from longspan.dataset.encode import Encoded, Encoder
from longspan.dataset.reading.layouts import Reading, read_example
from longspan.dataset.rows import Rows, Stored
from longspan.options.schema import DatasetOptions


class RowFormat:
    """How records become rows. This is the format of `sft`. An objective overrides the steps in which it differs."""

    def __init__(self, options: DatasetOptions) -> None:
        self.options = options

    def read(self, record: dict[str, Any], spelled: Mapping[str, str], notes: set[str]) -> Reading:
        """`record` has normalised keys, and `spelled` gives the file's own spelling of each."""
        return read_example(record, spelled, notes, wants_text=self.options.is_pretraining)

    def encode(self, encoder: Encoder, reading: Reading, notes: set[str]) -> Iterable[Encoded]:
        return encoder.encode_each(reading.example, notes, reading.weight)

    def check_training_rows(self, rows: Stored) -> None:
        """Refuse a set of rows from which nothing can be learned, although each row is valid."""

    def as_trained(self, rows: Rows) -> Rows:
        """The rows of one set, with anything that they need from each other."""
        return rows
