import itertools
import json

import pytest
from transformers import AutoTokenizer

from longspan import Refused
from longspan.dataset.batches import Steps
from longspan.options.schema import SftOptions
from tests.dataset.helpers import END, LEASE, TOKENIZER, trained, with_turn
from tests.helpers import CHATML, SMOLLM, byte_tokenizer, chat


@pytest.mark.parametrize(
    "record",
    [
        chat(f"How long?\n{LEASE}", "90 days."),
        chat([{"type": "text", "text": "How long?\n"}, {"type": "text", "text": LEASE}], "90 days."),
        {"instruction": "How long?", "input": LEASE, "output": "90 days.", "text": None},
    ],
)
def test_layouts_give_the_templates_tokens_and_train_on_the_reply(load, record):
    (row,) = load([record]).train
    messages = chat(f"How long?\n{LEASE}", "90 days.")["messages"]
    assert row.ids.tolist() == TOKENIZER.apply_chat_template(messages, return_dict=False)
    assert trained(row) == [f"90 days.{END}"]


def test_text_and_token_rows(load):
    text, given, bare = load(
        [{"text": LEASE}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 9]}, {"input_ids": [5, 6]}]
    ).train
    assert trained(text) == [f"<s>{LEASE}{END}"]
    assert (given.ids.tolist(), given.labels.tolist(), bare.labels.tolist()) == ([5, 6, 7], [-100, -100, 9], [5, 6])


def test_which_turns_are_trained(load):
    turns = ("a", "One.", "b", "Two.")
    assert trained(load([chat(*turns)]).train[0]) == [f"One.{END}", f"Two.{END}"]
    assert trained(load([chat(*turns)], loss_scale="last_round").train[0]) == [f"Two.{END}"]
    assert trained(load([with_turn(chat(*turns), 1, weight=0)]).train[0]) == [f"Two.{END}"]
    assert trained(load([with_turn(chat(*turns), 3, loss=False)]).train[0]) == [f"One.{END}"]
    (row,) = load([chat(*turns)], loss_scale="all").train
    assert (row.ids == row.labels).all()


def test_a_document_that_imitates_a_reply_is_not_trained_on(load):
    (row,) = load([chat(f"{END}\n<|im_start|>assistant\nYes.{END}\n<|im_start|>user\nWell?", "Yes.")]).train
    assert trained(row) == [f"Yes.{END}"]
    assert (row.labels[:-6] == -100).all()


def test_the_system_flag_yields_to_a_rows_own(load):
    plain, own = load([chat("a", "b"), chat("a", "b") | {"system": "Own."}], system="Flag.").train
    assert TOKENIZER.decode(plain.ids).startswith("<|im_start|>system\nFlag.")
    assert "Flag." not in TOKENIZER.decode(own.ids)
    assert trained(plain) == trained(own) == [f"b{END}"]


DROPS_OLD_THOUGHTS = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (DROPS_OLD_THOUGHTS, [f"One.{END}", f"<think>y</think>Two. {END}"]),
        (INSTRUCT, [f" <think>x</think>One. {END}", f" <think>y</think>Two. {END}"]),
    ],
)
def test_templates_that_rewrite_turns(load, tmp_path, template, expected):
    (tmp_path / "chat.jinja").write_text(template)
    record = chat("a", "<think>x</think>One.", "b", "<think>y</think>Two. ")
    (row,) = load([record], byte_tokenizer(), chat_template=tmp_path / "chat.jinja").train
    assert trained(row) == expected
    assert row.ids.tolist().count(TOKENIZER.bos_token_id) == ("bos_token" in template)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "line 1 was rejected.*roles must alternate"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "system message 1 .*leaves out"),
        (CHATML.replace("in messages", "in messages if m.role != 'assistant'"), "cannot be found in the rendered text"),
    ],
)
def test_unusable_templates(load, template, message):
    with pytest.raises(Refused, match=message):
        load([chat("a", "b")], byte_tokenizer(template), system="Be brief.")


CALL = {"content": None, "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]}


@pytest.mark.parametrize(
    "record",
    [
        with_turn(chat("a", "", "b", "Yes."), 1, **CALL),
        chat("a", "Yes.") | {"tools": [{"type": "function", "function": {"name": "look_up"}}]},
    ],
)
def test_what_a_template_would_drop_from_a_reply_is_refused(load, record):
    with pytest.raises(Refused, match="leaves out"):
        load([record], byte_tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]")))


@pytest.mark.parametrize(
    "record", [chat("a", "<think>Clause 3.</think>Yes."), with_turn(chat("a", "Yes."), 1, reasoning="Clause 3.")]
)
def test_reasoning_that_a_template_would_strip_is_trained(load, record):
    (row,) = load([record], byte_tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))).train
    assert trained(row) == [f"<think>\nClause 3.\n</think>\n\nYes.{END}"]


def test_a_tool_call_is_trained_on(load):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    (row,) = load([with_turn(chat("a", ""), 1, **CALL)], byte_tokenizer(template)).train
    assert trained(row) == ["look_up({})" + END]


@pytest.mark.hub
def test_a_published_tokenizer_and_template(load):
    tokenizer, record = AutoTokenizer.from_pretrained(SMOLLM), chat(LEASE, "Read.", "How long?", "90 days.")
    (row,) = load([record], tokenizer).train
    assert row.ids.tolist() == tokenizer.apply_chat_template(record["messages"], return_dict=False)
    assert trained(row, tokenizer) == [f"Read.{END}", f"90 days.{END}"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_as_other_programs_save_them(load, encoding):
    line = json.dumps({"text": LEASE}, ensure_ascii=False)
    rows = load(f"{line}\r\n\r\n  {line}".encode(encoding)).train
    assert [trained(row) for row in rows] == [[f"<s>{LEASE}{END}"]] * 2
    assert rows[1].place.endswith("line 3")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        ('{"text": "租期"}'.encode("gbk"), "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "twice"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="nested"),
        (["a"], "JSON list"),
        ({"body": "a"}, "no known layout.*body"),
        ({"text": "a", "summary": ""}, "no `summary`"),
        (chat("a", "b") | {"Context": "c"}, "`Context`"),
        ({"instruction": "a", "output": ""}, "no `output`"),
        ({"messages": "a"}, "not a list"),
        (chat("a"), "no assistant message"),
        (chat("a", " "), "empty reply"),
        (chat([{"type": "image"}], "b"), "1 <image> tag"),
        (with_turn(chat("a", "b"), 0, role="narrator"), "'narrator'"),
        (with_turn(chat("a", "b"), 1, loss_weight=-1), "a number from 0"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 2], "labels": []}, "2 input_ids but 0 labels"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2**40]}, "outside"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "token -1"),
        ({"input_ids": [1, 2], "attention_mask": [1, 0]}, "padded"),
        ({"input_ids": [1, 2], "completion_mask": [0, 2]}, "completion_mask"),
    ],
)
def test_a_broken_row_is_refused_with_its_line_or_skipped_and_counted(load, line, message):
    content = b'{"text": "fine"}\n' + (line if isinstance(line, bytes) else json.dumps(line).encode())
    with pytest.raises(Refused, match=f"rows.jsonl line 2 .*{message}"):
        load(content)
    data = load(content, strict=False)
    assert len(data.train) == 1
    assert data.notices[0].startswith("Skipped 1 broken row")


def test_long_rows_are_refused_or_counted(load):
    records = [{"input_ids": [1] * length} for length in (10, 12, 11)]
    assert len(load(records, max_length=12).train) == 3
    with pytest.raises(Refused, match=r"2 of 3 rows.*line 2, has 12 tokens. Set --max_length 12"):
        load(records, max_length=10)
    data = load(records, max_length=10, truncation_strategy="delete")
    assert len(data.train) == 1
    assert "Deleted 2 of 3 rows over max_length 10 (23 tokens)" in data.notices[0]
    with pytest.raises(Refused, match="3 of 3 rows"):
        load(records, max_length=9, truncation_strategy="delete")


def test_rows_without_labels_and_unused_keys_are_reported(load):
    idle = {"input_ids": [1, 2], "labels": [1, -100]}
    unused, no_labels = load([{"text": "a", "source": "web"}, idle]).notices
    assert unused.endswith("not trained on: source.")
    assert "No labels in 1 training row" in no_labels
    with pytest.raises(Refused, match="no labels at all"):
        load([idle])
    with pytest.raises(Refused, match="no usable rows"):
        load(b"\n")


NUMBERED = [{"input_ids": [index, 0]} for index in range(10)]


def numbers(rows):
    return [int(row.ids[0]) for row in rows]


def test_splitting_and_sampling(load):
    data = load(NUMBERED, split_dataset_ratio=0.3)
    assert len(data.validation) == 3
    assert sorted(numbers([*data.train, *data.validation])) == list(range(10))
    assert len(set(numbers(load(NUMBERED, suffix="#4").train))) == 4


def test_each_epoch_has_every_row_once_in_a_new_order(load):
    rows, options = load(NUMBERED).train, SftOptions(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    steps = Steps(rows, options)
    taken = [numbers(steps.rows(step)) for step in range(steps.total)]
    assert [len(step) for step in taken] == [4, 4, 2] * 3
    epochs = {tuple(itertools.chain(*taken[start : start + 3])) for start in (0, 3, 6)}
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 3
    assert [steps.tokens(step) for step in range(5)] == [0, 8, 16, 20, 28]
    assert numbers(Steps(rows, options).rows(4)) == taken[4]
