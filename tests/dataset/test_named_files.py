"""Rows that name their documents: how names are found, what stays out of reach, and what is done only once."""

import itertools
import json
import os
import random
import re
import zipfile

import numpy as np
import pytest
from transformers import AutoTokenizer

import longspan
from examples.contracts import invent, write_pdf
from longspan import Refused
from longspan.dataset import tokens
from longspan.dataset.converters import guard
from longspan.dataset.formats import documents
from tests.dataset.helpers import decoded, turns
from tests.helpers import chat, write_jsonl

QA = {"question": "Who?", "answer": "I."}
WORDS = re.split("/", "the/tenant/shall//pay\n\nrent/1234567/notice,/租期为三年。/😀/co-op's/.../days")


@pytest.fixture
def load(load, tmp_path):
    """Load from data/rows.jsonl, beside some documents. A secret is outside that folder."""
    for name in ("leases/Café lease.txt", "a.md", "2024/terms.txt", "2025/terms.txt", ".env", "../secret.txt"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"Text of {name}!")
    (tmp_path / "data/link.txt").symlink_to(tmp_path / "secret.txt")
    (tmp_path / "data/leases/deep-link.txt").symlink_to(tmp_path / "secret.txt")
    (tmp_path / "data/above").symlink_to(tmp_path)
    return lambda content, **options: load(content, **{"file": "data/rows.jsonl"} | options)


LEASE = "Text of leases/Café lease.txt!"
TWO = f"# a.md\n\nText of a.md!\n\n# Café lease.txt\n\n{LEASE}"


@pytest.mark.parametrize(
    ("naming", "document"),
    [
        *(({key: "leases/Café lease.txt"}, LEASE) for key in ("file", "files", "File name", "FileName", "path")),
        *(
            ({"file": x}, LEASE)
            for x in ("Café lease.txt", " CAFE\u0301 LEASE.TXT", "Café lease", "leases\\Café lease.txt")
        ),
        *(({key: "Café lease.txt"}, LEASE) for key in ("document", "Contract", "input")),
        *(({"files": x}, TWO) for x in (["a.md", "Café lease.txt"], "a.md; Café lease.txt", "['a.md', 'Café lease']")),
        (
            {"files": ["2024/terms.txt", "2025/terms.txt"]},
            "# 2024/terms.txt\n\nText of 2024/terms.txt!\n\n# 2025/terms.txt\n\nText of 2025/terms.txt!",
        ),
        *(({key: "Café lease.txt"}, LEASE) for key in ("Document name", "Contract file")),
        ({"Document": "Café lease"}, LEASE),
        ({"file_1": "a.md", "file_2": "Café lease.txt"}, TWO),
        ({"context": "An excerpt.", "file": "elsewhere.pdf"}, "An excerpt."),
    ],
)
def test_a_named_file_is_the_document(load, naming, document):
    assert decoded(load([naming | QA]).train[0]) == turns(f"{document}\n\nWho?", "I.")


def test_every_layout_may_name_a_file(load):
    named, want = {"file": "a.md"}, turns("Text of a.md!\n\nWho?", "I.")
    records = [named | {"qas": [QA]}, {"qas": [named | QA]}, named | chat("Who?", "I.")]
    records += [named | chat("Text of a.md!\n\nWho?", "I.")]  # the file only says where the text came from
    assert [decoded(row) for row in load(records).train] == [want] * 4
    assert decoded(load([named], use_chat_template=False, loss_scale="all").train[0]) == "<s>Text of a.md!<|im_end|>"
    pairs = [{"prompt": x, "chosen": "I.", "rejected": "You."} for x in ("Who?", "\n\nHuman: Who?\n\nAssistant:")]
    pairs += [{"chosen": chat("Who?", "I.")["messages"], "rejected": chat("Who?", "You.")["messages"]}]
    assert [decoded(x.documents()[0]) for x in load([named | x for x in pairs], rlhf_type="dpo").train] == [want] * 3


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("../secret.txt", "leads out of"),
        ("leases/../../secret.txt", "leads out of"),
        ("..\\secret.txt", "leads out of"),
        ("{outside}/secret.txt", "leads out of"),
        ("link.txt", "leads out of"),
        ("deep-link.txt", "is a link that leads out of"),
        ("above/secret.txt", "leads out of"),
        ("secret.txt", "is not in"),
        ("~/secret.txt", "is not in"),
        (".env", "is hidden"),
        ("http://127.0.0.1:9/a.md", "is a web address"),
        ("terms.txt", "could be any of 2024/terms.txt, 2025/terms.txt"),
        ("2026/terms.txt", "is not in"),
        ("Cafe lease.txt", "Did you mean café lease.txt"),
        ("a\0.md", "leads out of"),
        ("x" * 5000, "is not in"),
        ("", "has an empty `file`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_that_gives_no_one_file_inside_the_folder_is_refused(load, tmp_path, name, said):
    records = [{"file": "a.md"} | QA, {"file": name.format(outside=tmp_path)} | QA]
    with pytest.raises(Refused, match=f"rows.jsonl line 2 .*{said}"):
        load(records)
    assert len(load(records, strict=False).train) == 1


@pytest.mark.parametrize(
    ("naming", "columns"),
    [
        ({"Source": "a.md"}, None),
        ({"File name": "a.md", "Contract": "Acme MSA"}, None),
        ({"old": "a.md", "hint": "See clause 4"}, {"old": "context", "hint": "context"}),
    ],
)
def test_a_file_that_would_not_be_read_is_refused(load, naming, columns):
    with pytest.raises(Refused, match=r"would not be in the prompt|without reading the file") as refusal:
        load([naming | QA], columns=columns)
    if remedy := re.search("add --columns '(.*?)'", str(refusal.value)):
        assert "Text of a.md!" in decoded(load(None, columns=json.loads(remedy[1])).train[0])


def test_a_key_that_says_where_the_answer_came_from_adds_nothing(load):
    records = [
        {"path": "a.md", "instruction": "Write it.", "output": "Text of a.md!"},
        QA | {"pdf": False, "files": []},
    ]
    assert [decoded(row) for row in load(records).train] == [turns("Write it.", "Text of a.md!"), turns("Who?", "I.")]


def test_only_the_user_widens_the_folder(load, tmp_path, monkeypatch):
    records = [{"file": "secret.txt"} | QA]
    assert "secret" in decoded(load(records, media_dir=tmp_path).train[0])
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.jsonl", json.dumps(records[0]))
    with pytest.raises(Refused, match="in a zip archive"):
        load(None, file="rows.zip")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(Refused, match=r"your home folder.*--media_dir"):
        load(records, file="rows.jsonl")


def test_the_cache_goes_by_the_files_content_and_by_what_a_name_finds(load, tmp_path):
    records, path = [{"file": "a.md"} | QA, {"file": "later.txt"} | QA], tmp_path / "data/a.md"
    assert len(load(records, strict=False).train) == 1
    stamp = path.stat()
    path.write_text("Text of b.md!")
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "Text of b.md!" in decoded(load(None, strict=False).train[0])
    (tmp_path / "data/leases/later.txt").write_text("New.")
    assert len(load(None, strict=False).train) == 2
    path.unlink()
    path.symlink_to(tmp_path / "secret.txt")
    assert len(load(None, strict=False).train) == 1


def test_a_run_does_not_resume_on_a_changed_document(options, tmp_path, monkeypatch):
    (tmp_path / "documents").mkdir()
    (path := tmp_path / "documents/a.txt").write_text("A lease.")
    write_jsonl(options["dataset"], [{"file": "a.txt"} | QA] * 2)
    monkeypatch.chdir(tmp_path)
    checkpoint = longspan.sft(**options | {"max_steps": 1, "media_dir": "documents"}).checkpoint
    monkeypatch.chdir(checkpoint)
    path.write_text("A deed.")
    with pytest.raises(Refused, match="allow_changed_data"):
        longspan.sft(resume_from_checkpoint=checkpoint, max_steps=2)


def test_a_document_is_converted_once_in_any_order_and_for_all_commands(load, tmp_path, monkeypatch):
    calls, convert = [], guard.convert
    monkeypatch.setattr(guard, "convert", lambda *given: calls.append(1) or convert(*given))
    for number in range(20):
        write_pdf(invent(number)[0], tmp_path / f"data/{number}.pdf")
    records = [{"file": f"{x}.pdf", "question": asked, "answer": "I."} for asked in "ab" for x in range(20)]
    want = load(records, dataset_cache_dir=tmp_path / "cache").fingerprint()
    next((tmp_path / "cache/documents").iterdir()).write_bytes(b"")
    documents._converted.cache_clear()
    assert load(None, dataset_cache_dir=tmp_path / "cache", strict=False).fingerprint() == want
    assert len(calls) == 21


def asked(document, count):
    return {
        "document": document,
        "qas": [{"question": f"What is item {x}?", "answer": f"{7 * x}."} for x in range(count)],
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_scale": "all"},
        *({"truncation_strategy": x, "max_length": 12000} for x in ("left", "right", "middle")),
    ],
    ids=str,
)
def test_a_document_is_tokenised_and_stored_once(load, tmp_path, monkeypatch, options):
    sizes, encoded = [], tokens._encoded
    monkeypatch.setattr(tokens, "_encoded", lambda tokenizer, text: sizes.append(len(text)) or encoded(tokenizer, text))
    document = " ".join(random.Random(0).choices(WORDS, k=2000))
    rows = load([asked(document, 60)], dataset_cache_dir=tmp_path / "cache", **options).train
    assert sum(sizes) < 3 * len(document)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 4 * 8 * len(rows[0])
    monkeypatch.setattr(tokens, "_SHORTEST", 10**9)
    assert load(None, **options).fingerprint() == rows.fingerprint()


def test_a_file_that_chats_name_is_stored_once(load, tmp_path):
    (tmp_path / "data/long.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=2000)))
    records = [{"file": "long.txt"} | chat(f"What is item {x}?", "I.") for x in range(30)]
    rows = load(records, dataset_cache_dir=tmp_path / "cache").train
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 3 * 8 * len(rows[0])


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_a_shared_document_gives_the_tokens_of_the_whole_text(name):
    tokenizer, draw = AutoTokenizer.from_pretrained(name), random.Random(0)
    shared, spliced = tokens.DocumentTokens(tokenizer), 0
    edges = ["", " ", "\n", "1" * 200, " " * 300, "a" * 301, "😀" * 40]
    for start, end in itertools.product(edges, repeat=2):
        document = start + " ".join(draw.choices(WORDS, k=300)) + end
        text = f"{draw.choice(edges)}{document}{draw.choice(edges)}Who?"
        found = tokens.TextTokens(shared, text, None, document=document)
        want = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        assert np.array_equal(found.ids, want["input_ids"])
        assert [found._characters(at) for at in range(len(found.ids))] == want["offset_mapping"]
        spliced += len(found._pieces) > 1
    assert spliced > 20
