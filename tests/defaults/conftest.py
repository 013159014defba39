import pytest

import longspan
from tests.helpers import write_jsonl


@pytest.fixture
def read(model_folder, tmp_path):
    """The rows that `sft` would train on, from records or from a file, as texts with ⟦ ⟧ around what is trained."""

    def read(records, **flags):
        path = write_jsonl(tmp_path / "rows.jsonl", records) if isinstance(records, list) else records
        found = longspan.data(model=model_folder, dataset=path, samples=99, **flags)
        return sorted(sample["text"] for sample in found["samples"])

    return read
