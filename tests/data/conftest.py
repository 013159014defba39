import pytest

from longspan.data.dataset import load_data
from longspan.data.encode import Encoder
from longspan.options.schema import SftOptions
from tests.data.helpers import TOKENIZER
from tests.helpers import write_jsonl


@pytest.fixture
def load(tmp_path):
    """From records, from a file's bytes, or with None from what `file` already names."""

    def load(content, tokenizer=TOKENIZER, suffix="", file="rows.jsonl", **options):
        path = tmp_path / file
        if content is not None:
            path.write_bytes(content) if isinstance(content, bytes) else write_jsonl(path, content)
        options = SftOptions(**{"dataset": f"{path}{suffix}"} | options)
        return load_data(options, Encoder(tokenizer, len(tokenizer), options))

    return load
