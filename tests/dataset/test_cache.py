"""The token cache, and `longspan data`."""

import json
import os
import shutil
import time
import tracemalloc

import psutil
import pytest

from longspan import Failed, Refused
from longspan.commands.cli import main
from longspan.dataset.encode import Encoder
from longspan.dataset.questions import Questions
from longspan.dataset.reading.records import Records
from longspan.dataset.tokenise import Tokeniser
from longspan.options.schema import SftOptions
from longspan.train.setup import set_up
from tests.dataset.helpers import decoded
from tests.helpers import CHATML, byte_tokenizer, chat, flags, with_notices, write_jsonl


@pytest.fixture
def builds(monkeypatch, tmp_path):
    calls, build = [], Tokeniser.build
    monkeypatch.setenv("LONGSPAN_CACHE", str(tmp_path / "cache"))

    def counted(*arguments):
        calls.append(1)
        return build(*arguments)

    monkeypatch.setattr(Tokeniser, "build", counted)
    return calls


def test_rows_are_tokenised_once_and_again_when_anything_changes(load, builds, tmp_path):
    record = chat("a", "b") | {"id": 1}
    first, stamp = load([record]), (tmp_path / "rows.jsonl").stat()
    again = load([record], max_length=99, packing=True, dataset_num_proc=1)
    assert (len(builds), again.notices[0], decoded(again.train[0])) == (1, first.notices[0], decoded(first.train[0]))

    write_jsonl(tmp_path / "rows.jsonl", [chat("c", "b") | {"id": 1}])
    os.utime(tmp_path / "rows.jsonl", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "user\nc" in decoded(load(None).train[0])
    larger = byte_tokenizer()
    larger.add_tokens(["user"])
    changes = [
        {"tokenizer": larger},
        {"tokenizer": byte_tokenizer("!" + CHATML)},
        {"system": "s"},
        {"loss_scale": "all"},
    ]
    changes += [{"columns": {"id": "system"}}]
    assert len({load([record], **change).fingerprint() for change in [{}, *changes]}) == 6


def test_a_notice_about_rows_is_counted_once_cached_and_kept_from_inference(load, builds, tmp_path):
    # A lone `document` makes the reader scan the source a second time. The other notice comes from a worker thread.
    weighted = chat("a", "b<|im_end|>c") | {"loss_weight": 2}
    first, again, path = load([{"document": "a"}, *[weighted] * 70]), load(None), tmp_path / "rows.jsonl"
    assert [f"(70 rows, the first at {path} line 2)." in notice for notice in first.notices] == [True, True]
    assert (len(builds), again.notices) == (1, first.notices)
    options, tokenizer = SftOptions(dataset=str(path)), byte_tokenizer()
    questions, notices = with_notices(Questions, options, Encoder(tokenizer, len(tokenizer), options), None, True)
    assert (len(questions), notices) == (71, [])


def test_a_damaged_cleared_or_unusable_cache_changes_nothing(load, builds, tmp_path):
    want = (data := load([chat("a", "b")])).fingerprint()
    (tokens,) = (tmp_path / "cache").rglob("*/*/tokens")
    tokens.with_name("other").write_bytes(b"\7" + tokens.read_bytes()[1:])
    tokens.with_name("other").replace(tokens)
    assert (load(None).fingerprint(), len(builds)) == (want, 2)
    shutil.rmtree(tmp_path / "cache")
    assert data.fingerprint() == want
    without = load(None, dataset_cache_dir=tmp_path / "rows.jsonl")
    assert (without.fingerprint(), without.notices[0][:18]) == (want, "Cannot keep tokens")


def test_entries_unused_for_a_month_go(load, builds, tmp_path):
    load([{"text": "old"}])
    (old,) = (tmp_path / "cache/tokens").glob("*/")
    os.utime(old, (0, time.time() - 31 * 86400))
    load([{"text": "new"}])
    assert not old.exists()


@pytest.mark.slow
def test_threads_keep_the_order_and_rows_are_not_held_in_memory(load, builds):
    peaks = []
    for count in (300, 1500):
        content = "".join(json.dumps({"text": f"{at} " + "x" * 2000}) + "\n" for at in range(count)).encode()
        load([{"text": "so that imports are not counted"}])
        tracemalloc.start()
        rows = load(content, dataset_num_proc=2).train
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert [int(decoded(row)[3:].split()[0]) for row in rows[::97]] == list(range(0, 1500, 97))
    assert peaks[1] < 1.5 * peaks[0]


def test_the_data_command_shows_and_dumps_what_sft_trains_on(options, tmp_path, capsys):
    words = ["data", *flags(options)[1:], "--json", str(tmp_path / "data.json")]
    assert main([*words, "--max_length", "100"]) == 0
    shown, result = capsys.readouterr().out, json.loads((tmp_path / "data.json").read_text())
    for part in (
        "messages: 5",
        "100: 2 rows over it, by 49 tokens",
        "█  over max_length",
        "⟦1 days.<|im_end|>⟧",
        "would refuse",
    ):
        assert part in shown
    assert [(x["to"], x["rows"]) for x in result["histogram"]] == [(64, 2), (100, 1), (128, 1), (137, 1)]

    dump = ["--max_length", "100", "--dump", str(tmp_path / "dump.jsonl")]
    assert main([*words, *dump]) == 2
    assert main([*words, *dump, "--truncation_strategy", "middle", "--packing", "true"]) == 0
    rows = set_up(options | {"max_length": 100, "truncation_strategy": "middle"}).data.train
    dumped = [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text().splitlines()]
    assert dumped == [{"input_ids": row.ids.tolist(), "labels": row.labels.tolist()} for row in rows]
    assert main([*words, "--dump", str(options["dataset"])]) == 2
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_file_edited_while_it_is_read_is_refused_and_not_cached(load, builds, tmp_path, monkeypatch, is_undone):
    path, read = tmp_path / "rows.jsonl", Records.__iter__

    def edited(records):
        write_jsonl(path, [{"text": "edited"}])
        yield from read(records)
        if is_undone:
            write_jsonl(path, [{"text": "first"}])
            os.utime(path, (0, 0))

    with monkeypatch.context() as patch, pytest.raises(Refused, match="changed while it was being read"):
        patch.setattr(Records, "__iter__", edited)
        load([{"text": "first"}])
    assert "first" in decoded(load([{"text": "first"}]).train[0])


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-3], lambda x: bytes(len(x)), lambda x: b"\7" + x[1:]])
def test_damage_to_an_entry_in_use_is_noticed(load, builds, tmp_path, damage):
    rows = load([chat("a", "b")]).train
    (tokens,) = (tmp_path / "cache").rglob("*/*/tokens")
    want = decoded(rows[0])
    tokens.write_bytes(damage(tokens.read_bytes()))
    with pytest.raises(Failed, match=r"rows.jsonl line 1 were damaged"):
        rows[0]
    assert decoded(load(None).train[0]) == want


@pytest.mark.parametrize("cache", ["cache", "0.txt"], ids=["cached", "without a cache"])
def test_more_sources_than_a_process_may_have_files_open(load, tmp_path, monkeypatch, cache):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("longspan.dataset.load._MOST_OPEN", 5)
    for number in range(60):
        (tmp_path / f"{number}.txt").write_text(f"Text {number}.")
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, usual[1]))
    try:
        data = load(None, dataset=[tmp_path / f"{x}.txt" for x in range(60)], dataset_cache_dir=tmp_path / cache)
        assert [decoded(row) for row in data.train] == [f"<s>Text {x}.<|im_end|>" for x in range(60)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert len(data.notices) == (cache != "cache")
