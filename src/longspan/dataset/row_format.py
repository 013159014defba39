"""The part of reading a data set that depends on the objective."""

from collections.abc import Iterable, Mapping
from typing import Any

from longspan.batch.row import Row
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded
from longspan.dataset.reading.layouts import Reading, read_example
from longspan.dataset.rows import Rows, Stored
from longspan.options.schema import DatasetOptions


class RowFormat:
    """How records become rows. This is the format of `sft`. An objective overrides the steps in which it differs."""

    def __init__(self, options: DatasetOptions) -> None:
        self.options = options

    def identity(self) -> list[Any]:
        """Return what this format's rows depend on besides the data options. It is part of the token cache's key."""
        return [self.options.objective.implementation]

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        """Turn a record into an example. `record` has normalised keys; `spelled` maps them to the file's spelling."""
        return read_example(record, spelled, wants_text=self.options.is_pretraining)

    def encode(self, encoder: Encoder, reading: Reading) -> Iterable[Encoded]:
        return encoder.encode_each(reading.example, reading.weight)

    def check_visuals(self) -> None:
        """Called for a row with images or videos. Raise `BadRow` if this format would lose them."""

    def columns_of(self, row: Row) -> dict[str, Any]:
        """Return `row.values` as the columns of a record, such as {"label": "lease"}."""
        return {}

    def check_training_rows(self, rows: Stored) -> None:
        """Refuse a set of rows from which nothing can be learned, although each row is valid."""

    def as_trained(self, rows: Rows) -> Rows:
        """Return the training or validation rows in the form that the loss needs."""
        return rows
