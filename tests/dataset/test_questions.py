"""A document with its questions, multiple choice, and keys that would change what is trained."""

import csv
import json

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from longspan import Refused
from tests.dataset.helpers import END, LEASE, decoded, trained, turns, with_turn
from tests.helpers import chat

PAIRS = [("How long?", "90 days."), ("Who pays?", "The tenant.")]
ASKED, ANSWERS = map(list, zip(*PAIRS, strict=True))
OBJECTS = [{"question": x, "answer": y} for x, y in PAIRS]
SQUAD = [{"question": x, "id": "7", "answers": [{"text": y, "answer_start": 3}]} for x, y in PAIRS]
LAYOUTS = [
    {"document": LEASE, "qas": OBJECTS},
    {"context": LEASE, "questions": OBJECTS},
    {"context": LEASE, "annotations": OBJECTS},
    {"text": LEASE, "QA": [{"q": x, "a": y} for x, y in PAIRS]},
    {"article": LEASE, "qa_pairs": [list(pair) for pair in PAIRS]},
    {"context": LEASE, "qas": {"question": ASKED, "answer": ANSWERS}},
    {"context": LEASE, "question": ASKED, "answer": ANSWERS},
    {"story": LEASE, "questions": ASKED, "answers": {"input_text": ANSWERS, "answer_start": [1, 2]}},
    {"title": "Lease", "paragraphs": [{"context": LEASE, "qas": SQUAD}]},
]


@pytest.mark.parametrize("record", LAYOUTS, ids=lambda record: "+".join(record))
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_each_question_gets_a_row_with_the_document(load, tmp_path, record, form):
    if form == "parquet":
        Dataset.from_list([record]).to_parquet(tmp_path / "rows.parquet")
    elif form == "csv":
        with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([record, record.values()])
    rows = load([record] if form == "jsonl" else None, file=f"rows.{form}").train
    assert [(decoded(row), trained(row)) for row in rows] == [
        (turns(f"{LEASE}\n\n{x}", y), [y + END]) for x, y in PAIRS
    ]
    assert rows[1].place.endswith("question 2")


def test_a_documents_questions_stay_on_one_side_also_when_they_repeat(load):
    records = [{"document": f"Deed {number}.", "qas": OBJECTS} for number in range(10)]
    data = load(records, suffix="#20", split_dataset_ratio=0.3)
    train, held = ([decoded(row).split(".")[0] for row in rows] for rows in (data.train, data.validation))
    assert (len(train), len(held), len(set(held))) == (28, 6, 3)
    assert not set(train) & set(held)


def test_what_belongs_to_one_question_stays_with_it(load):
    record = {"context": "D", "questions": ["a", "b", "c"], "answers": [0, 1, 1], "weight": [1, 0, 1]}
    rows = load([record | {"options": [["x", "y"], ["z", "w"], ["u", "v"]], "reasoning": ["p", "q", "r"]}]).train
    assert [decoded(row) for row in rows] == [
        turns("D\n\na\nA. x\nB. y", "<think>\np\n</think>\n\nA"),
        turns("D\n\nc\nA. u\nB. v", "<think>\nr\n</think>\n\nB"),
    ]


@pytest.mark.parametrize(
    ("options", "answer", "lines", "reply"),
    [
        ({"choices": ["x", "y"]}, 0, "A. x\nB. y", "A"),
        ({"options": '["x", "y"]'}, "y", "A. x\nB. y", "y"),
        ({"options": ["(A) x", "(B) y"]}, "B", "(A) x\n(B) y", "B"),
        ({"options": {"A": "x", "B": "y"}}, "B", "A. x\nB. y", "B"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "2", "1. x\n2. y", "2"),
        ({"B": "y", "A": "x"}, "B", "A. x\nB. y", "B"),
        ({"option1": "x", "option2": "y"}, 2, "1. x\n2. y", "2"),
    ],
    ids=str,
)
def test_options_follow_their_question(load, options, answer, lines, reply):
    (row,) = load([{"question": "Which?", **options, "answer": answer}]).train
    assert decoded(row) == turns(f"Which?\n{lines}", reply)


PLAIN = {"question": "a", "answer": "b"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"context": "D", "questions": ASKED, "answers": ["x"]}, "2 `questions` but 1 `answers`"),
        ({"context": "D", "qas": [PLAIN, {"question": "c"}]}, "question 2 has no `answer`"),
        ({"context": "D", "qas": [PLAIN | {"context": "E"}]}, "both in and beside"),
        ({"context": "D", "questions": ASKED}, "no `answer`"),
        (PLAIN | {"follow_ups": OBJECTS}, "further questions"),
        ({"text": "D", "probes": ASKED}, "text in `probes`"),
        (PLAIN | {"choices": ["x", "y"], "answer": 2}, "counted from 0"),
        (PLAIN | {"choices": ["1", "0"], "answer": 1}, "an option or an option's index"),
        (PLAIN | {"loss_weight": "nan"}, "a number from 0"),
        (PLAIN | {"turn_mask": [0, 1]}, "a mask"),
        (PLAIN | {"apis": json.dumps([{"name": "f", "parameters": {}}])}, "tool schemas"),
        (PLAIN | {"model_reasoning": "Well. " * 20}, "reasoning"),
        (PLAIN | {"body": "Clause. " * 200}, "text in `body`"),
        (PLAIN | {"kto_tag": False}, "preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
        (chat("a", "b") | {"loss_mask": [0, 1, 1]}, "3 values in `loss_mask` for 2 turns"),
        (with_turn(chat("a", "b"), 1, skip_loss=True), "a mask that is not read"),
        (with_turn(chat("a", "b"), 1, label=False), "preference data"),
        (chat("a", [{"type": "text", "text": "b", "loss_weight": x} for x in (1, 2)]), "weighs the parts of message 2"),
        ({"input_ids": [1, 2], "target_mask": [0, 1]}, "target_mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_change_what_is_trained_is_not_dropped(load, record, message):
    with pytest.raises(Refused, match=message):
        load([record])


def test_weights_and_masks_of_rows_and_tokens_are_obeyed(load):
    data = load([PLAIN | {"weight": "0"}, PLAIN | {"weight": 1.0}, {"input_ids": [5, 6], "completion_mask": [0, 1]}])
    assert (trained(data.train[0]), data.train[1].labels.tolist(), len(data.train)) == (["b" + END], [-100, 6], 2)
    assert "left out because its `weight` masks it (1 row, at" in " ".join(data.notices)


def test_no_token_spans_the_end_of_the_prompt(load):
    """This tokenizer would join the prompt's last line break with the reply's first, which inference cannot do."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="</s>")
    (row,) = load([chat("a", "\nb")], tokenizer).train
    prompt = tokenizer.apply_chat_template(chat("a")["messages"], add_generation_prompt=True, return_dict=False)
    assert (row.ids[: len(prompt)].tolist(), trained(row, tokenizer)) == (prompt, ["\nb</s>"])
