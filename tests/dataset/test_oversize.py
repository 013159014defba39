"""Rows that cannot fit are refused or dropped without being tokenised."""

import gzip
import json

import pytest
from transformers import PreTrainedTokenizerBase

from longspan import Refused
from longspan.commands.cli import main
from longspan.dataset.oversize import ALWAYS_TOKENISED
from tests.dataset.helpers import decoded
from tests.helpers import byte_tokenizer, chat, flags, write_jsonl

HUGE = "clause " * (ALWAYS_TOKENISED // 6)


@pytest.fixture
def tokenised(monkeypatch):
    """Record the length of every text that is given to the tokenizer."""
    sizes, call = [], PreTrainedTokenizerBase.__call__

    def counted(tokenizer, text, **keywords):
        sizes.append(len(text))
        return call(tokenizer, text, **keywords)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", counted)
    return sizes


@pytest.mark.parametrize("record", [{"text": HUGE}, chat(HUGE, "Yes.")], ids=["text", "chat"])
def test_a_huge_row_is_refused_or_deleted_from_its_beginning_alone(load, tokenised, record):
    content = gzip.compress(f"{json.dumps({'text': 'short'})}\n{json.dumps(record)}\n".encode())
    with pytest.raises(Refused, match=r"rows.jsonl.gz line 2, has about 61[01],\d{3} tokens.*strategy delete"):
        load(content, file="rows.jsonl.gz", max_length=1000)
    data = load(content, file="rows.jsonl.gz", max_length=1000, truncation_strategy="delete")
    assert [decoded(row) for row in data.train] == ["<s>short<|im_end|>"]
    assert (data.found.tally.rows_deleted, "are estimated" in data.notices[0]) == (1, True)
    assert sum(tokenised) < len(HUGE) / 20


def test_a_row_that_was_left_untokenised_is_whole_under_a_greater_limit(load):
    records = [{"text": "short"}, {"text": HUGE}]
    assert len(load(records, max_length=1000, truncation_strategy="delete").train) == 1
    assert list(load(records, max_length=len(HUGE) + 2, truncation_strategy="delete").train.lengths) == [
        7,
        len(HUGE) + 2,
    ]


def test_many_characters_in_few_tokens_are_not_taken_for_too_long(load):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["-" * 512])
    (row,) = load([{"text": "-" * 512 * 1100}], tokenizer, max_length=1102).train
    assert len(row) == 1102


def test_a_file_of_rows_over_the_limit_is_not_read_to_its_end(load, tmp_path, tokenised, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("longspan.dataset.tokenise._MOST_TOKENS_OVER", 10**5)
    parquet.write_table(pyarrow.table({"text": ["x" * 40_000] * 500}), tmp_path / "rows.parquet")
    with pytest.raises(Refused, match=r"Stopped reading after 3 rows.*Set --max_length 40002"):
        load(None, file="rows.parquet", max_length=1000, dataset_num_proc=1, dataset_cache_dir=tmp_path / "cache")
    assert sum(tokenised) < 20 * 40_000
    assert not list((tmp_path / "cache").rglob("index"))


@pytest.mark.parametrize("options", [{}, {"max_length": 100, "truncation_strategy": "left", "strict": False}])
def test_a_row_that_memory_cannot_hold_is_refused_before_the_tokenizer_ends_the_process(load, monkeypatch, options):
    monkeypatch.setattr("longspan.dataset.oversize.free_memory", lambda _: 2**20)
    with pytest.raises(Refused, match=r"line 2 has about .* 1.0 MiB is free"):
        load([{"text": "short"}, {"text": HUGE}], **options)


@pytest.mark.parametrize("others", [[], [{"text": "short"}]])
def test_the_data_command_counts_such_a_row(options, capsys, others):
    write_jsonl(options["dataset"], [*others, {"text": HUGE}])
    assert main(["data", *flags(options)[1:], "--packing", "true"]) == 0
    assert "512: 1 row over it" in capsys.readouterr().out


def test_a_huge_file_to_ask_about_is_refused_from_its_beginning(model_folder, tmp_path, tokenised, capsys):
    (tmp_path / "huge.txt").write_text(HUGE)
    assert main(["infer", "--model", str(model_folder), "--file", str(tmp_path / "huge.txt"), "--prompt", "Why?"]) == 2
    assert "far over the limit of 512" in capsys.readouterr().err
    assert sum(tokenised) < len(HUGE) / 20
