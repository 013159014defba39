"""A row that could be misread is either read as it was meant, or refused with a remedy that works."""

import csv
import json
import re

import pandas
import pytest
from datasets import Dataset

import longspan
from longspan import Refused
from tests.helpers import chat, write_jsonl

QA = {"question": "Who pays?", "answer": "The tenant."}
GOOD = {"document": "A lease.", **QA}
QAS = [QA, {"question": "How long?", "answer": "90 days."}]
LISTS = {"document": "A lease.", "questions": ["Who?", "When?"]}
USER, REPLY = chat("Hi", "Hello")["messages"]
CHOICE = {"question": "Capital of France?", "choices": ["Paris", "Rome", "Oslo"]}
PAIR = {"prompt": "Q", "chosen": "a", "rejected": "b"}

# Each row, and what its refusal says.
REFUSED = {
    **{f"media: {key}": (QA | {key: "x"}, "picture") for key in ("image", "video", "audio", "image_url", "Image 1")},
    "media: any key": (QA | {"file_name": "cats/1.PNG"}, "is not in"),
    "media: unknown key": (QA | {"cover": "cats/1.PNG"}, "picture"),
    "media: beside text": ({"text": "A cat.", "image": {"path": "a"}}, "picture"),
    "media: beside tokens": ({"input_ids": [5, 6], "images": ["a.png"]}, "picture"),
    "media: pixels": ({"input_ids": [5, 6], "pixel_values": [[0.5]]}, "picture"),
    "media: in a message": ({"messages": [USER | {"image": "a.png"}, REPLY]}, "never see it"),
    "shifted labels": ({"input_ids": [5, 6, 7, 8], "labels": [6, 7, 8, -100]}, "shifted already"),
    "lost labels": ({"input_ids": [5, 6, 7, 8], "labels": None}, "empty `labels`"),
    "lost mask": ({"input_ids": [5, 6, 7, 8], "completion_mask": None}, "empty `completion_mask`"),
    "lost question and answer": ({"document": "A lease.", "question": None, "answer": None}, "as plain text"),
    "lost questions": ({"document": "A lease.", "qas": []}, "empty `qas`"),
    "null questions": ({"document": "A lease.", "qas": None}, "empty `qas`"),
    "absent questions": ({"document": "A lease."}, "no question"),
    "lost document": (QA | {"document": ""}, "empty `document`"),
    "lost context": (QA | {"context": "\f\n"}, "empty `context`"),
    "lost input": (QA | {"input": None}, "empty `input`"),
    "lost question": (GOOD | {"question": ""}, "empty `question`"),
    "lost document of questions": ({"document": "", "qas": QAS}, "empty `document`"),
    "lost user message": (chat("", "b"), "empty user message"),
    "a filter's loss": (QA | {"loss": 2.31}, "`loss`.*only true or false"),
    "a message's loss": ({"messages": [USER, REPLY | {"loss": 2.31}]}, "`loss`.*only true or false"),
    "a parcel's weight": (QA | {"weight": 5}, "`weight`.*only true or false"),
    "messages as an answer": ({"question": "Hi", "answer": json.dumps([REPLY])}, "as JSON text"),
    "cut messages as an answer": ({"question": "Hi", "answer": json.dumps([REPLY])[:-4]}, "cannot be read"),
    "cut questions": ({"document": "A lease.", "items": str(QAS)[:-4]}, "no question|cannot be read"),
    "too few weights": (LISTS | {"questions": [*"abc"], "answers": [*"xyz"], "weights": [1, 0]}, "3 questions but 2"),
    "a class": ({"text": "A lease.", "label": "NDA"}, "--task_type seq_cls"),
    "a class of tokens": ({"input_ids": [5, 6], "label": 2}, "--task_type seq_cls"),
    "a file's name": (QA | {"Contract": "Master Agreement 01.pdf"}, "which is not in"),
    "a web address": (QA | {"document": "https://example.com/lease"}, "names a file or a web page"),
    "a file beside a question": (QA | {"file": "msa_01.pdf"}, "which is not in"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_row_is_refused_with_its_line_or_skipped(read, name):
    record, said = REFUSED[name]
    with pytest.raises(Refused, match=f"rows.jsonl line 2 .*({said})"):
        read([GOOD, record])
    assert read([GOOD, record], strict=False) == read([GOOD])


@pytest.mark.parametrize("name", REFUSED)
def test_each_columns_flag_that_a_refusal_suggests_works(read, name):
    with pytest.raises(Refused) as refusal:
        read([GOOD, REFUSED[name][0]])
    for columns in re.findall("--columns '(.*?)'", str(refusal.value)):
        assert read([REFUSED[name][0]], columns=columns)


@pytest.mark.parametrize(
    "records",
    [
        [{"instruction": "Say hi.", "input": "", "output": "Hi."}],
        [{"instruction": "Say hi.", "context": "", "response": "Hi."}],
        [QA | {"image": None, "has_image": False, "video_id": "x1", "num_images": 0, "source": "msa_01.pdf"}],
        [{"text": "A manual.", "question": None, "answer": None}, {"text": None, **QA}],
        [{"input_ids": [5, 6], "labels": None, "completion_mask": [0, 1]}],
        [QA | {"loss": True, "weight": 1, "loss_weight": 2.5}],
        [GOOD | {"document": "The tenant pays, as it is set out at some length in the attached lease.pdf."}],
        [{"document": "A lease."}, {"document": "A manual."}],
    ],
    ids=str,
)
def test_what_only_looks_alike_is_read(read, records):
    assert len(read(records)) == len(records)


def test_a_text_without_its_question_is_for_pt_alone(read):
    for record in ({"document": "A lease.", "question": None, "answer": None}, {"text": "A lease.", "label": "NDA"}):
        with pytest.raises(Refused):
            read([record])
        assert "⟦<s>A lease." in read([record], use_chat_template=False, loss_scale="all")[0]


@pytest.mark.parametrize("columns", [{"query": "{title}: {body}"}, {"title": "context", "body": "context"}], ids=str)
def test_an_empty_column_that_is_joined_is_refused(read, columns):
    with pytest.raises(Refused, match="an empty `body`"):
        read([{"title": "a", "body": "", "answer": "b"}], columns=columns)


@pytest.mark.parametrize("record", [PAIR | {"image": "a.png"}, PAIR | {"context": ""}], ids=str)
def test_a_pair_is_held_to_the_same(read, record):
    with pytest.raises(Refused, match=r"picture|empty `context`"):
        read([record], rlhf_type="dpo")


@pytest.mark.parametrize("strict", [True, False])
def test_answers_that_may_count_from_one_spoil_their_source(read, strict):
    with pytest.raises(Refused, match="no row has the answer 0"):
        read([CHOICE | {"answer": x} for x in (1, 2, 3)], strict=strict)
    assert re.findall("⟦(.)", "".join(read([CHOICE | {"answer": x} for x in (1, 0)]))) == ["A", "B"]
    assert "⟦1<" in read([CHOICE | {"choices": {"1": "Paris", "2": "Rome"}, "answer": 1}])[0]


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.mark.parametrize("cell", ["x" * 32767, "😀" + "x" * 32765], ids=["letters", "an emoji"])
def test_a_cell_that_excel_has_cut_is_refused(read, tmp_path, cell):
    path = write_csv(tmp_path / "rows.csv", [GOOD, GOOD | {"document": cell}])
    with pytest.raises(Refused, match=r"line 3 .*Excel cuts"):
        read(path, max_length=40_000)
    assert read(path, strict=False) == read([GOOD])


CALL = {"role": "user", "content": "It's {a} [b] array([1 2], dtype=x)"}
TABLES = {
    "questions": ([{"document": "A lease.", "qas": QAS}], {}),
    "squad": ([{"context": "A lease.", "qas": [{"question": "Who?", "answers": [{"text": "I."}] * 2}] * 2}], {}),
    "weights": ([LISTS | {"answers": ["I.", "Now."], "weights": [1, 0]}], {}),
    "tokens": ([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}], {}),
    "pairs": ([{"chosen": [CALL, REPLY], "rejected": [CALL, REPLY | {"content": "No"}]}], {"rlhf_type": "dpo"}),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("writer", ["datasets", "pandas"])
def test_a_csv_with_lists_gives_the_rows_of_its_parquet_file(read, tmp_path, name, writer):
    records, flags = TABLES[name]
    Dataset.from_list(records).to_parquet(parquet := tmp_path / "rows.parquet")
    table = Dataset.from_list(records) if writer == "datasets" else pandas.read_parquet(parquet)
    table.to_csv(tmp_path / "rows.csv")
    assert read(tmp_path / "rows.csv", **flags) == read(parquet, **flags) == read(records, **flags)


def test_a_list_that_numpy_has_shortened_is_refused(read, tmp_path):
    Dataset.from_list([{"document": "A lease.", "qas": QAS * 600}]).to_csv(tmp_path / "rows.csv")
    with pytest.raises(Refused, match="cannot be read"):
        read(tmp_path / "rows.csv")


def test_lists_of_questions_and_replies_give_a_pair_for_each(read, tmp_path):
    record = LISTS | {"chosen": ["c1", "c2"], "rejected": ["r1", "r2"]}
    table = write_csv(tmp_path / "rows.csv", [{x: y if x == "document" else json.dumps(y) for x, y in record.items()}])
    one_each = [
        {"document": "A lease.", "question": asked, "chosen": f"c{x}", "rejected": f"r{x}"}
        for x, asked in enumerate(LISTS["questions"], 1)
    ]
    assert read(table, rlhf_type="dpo") == read([record], rlhf_type="dpo") == read(one_each, rlhf_type="dpo")


@pytest.mark.parametrize("asked", [LISTS | {"answers": ["I.", "Now."]}, {"document": "A lease.", "qas": QAS}], ids=str)
def test_weights_beside_questions_are_those_of_the_questions(read, asked):
    (row,) = read([asked | {"weights": [1, 0]}])
    assert re.findall("⟦(.*?)<", row) in (["I."], ["The tenant."])


def test_a_folder_does_not_lose_the_documents_that_cannot_be_read(read, tmp_path):
    (folder := tmp_path / "leases").mkdir()
    for name in ("a.txt", "b.pdf", "logo.png"):
        (folder / name).write_text("A lease.")
    with pytest.raises(Refused, match=r"b\.pdf is damaged"):
        read(folder)
    assert read(folder, strict=False) == read(folder / "a.txt")


def test_a_max_length_beyond_the_model_gets_no_advice_while_the_rows_are_short(options, capsys):
    write_jsonl(options["dataset"], [GOOD])
    longspan.sft(**options | {"max_length": 1000, "max_steps": 1})
    assert "rope_scaling" not in capsys.readouterr().out
