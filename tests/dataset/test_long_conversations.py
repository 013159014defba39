"""A long conversation is examined in windows. That must give the same rows as examining it whole, in linear time."""

import random

import pytest
from transformers import PreTrainedTokenizerBase

from longspan import Refused
from tests.dataset.helpers import END, decoded, trained
from tests.dataset.test_templates import CALL, CALLED, TEMPLATES, TOOL, published
from tests.helpers import CHATML, byte_tokenizer, chat


def conversation(rounds, calls=0, reasoning=False):
    """Build a chat whose replies repeat, are quoted by prompts, follow up to `calls` tool calls, and may be masked."""
    draw, messages = random.Random(rounds), []
    for number in range(rounds):
        messages.append({"role": "user", "content": f"Reply {number % 3}. " * draw.choice([1, 1, 40]) + "And?"})
        for _ in range(draw.choice([0, calls])):
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            messages.append({"role": "tool", "content": f"Found {len(messages)}."})
        thought = {"reasoning_content": f"Thought {number}."} if reasoning else {}
        messages.append({"role": "assistant", "content": f"Reply {number % 3}.", "weight": number % 5 != 3} | thought)
    return {"messages": messages} | ({"tools": [{"type": "function", "function": TOOL}]} if calls else {})


@pytest.fixture
def rendered(monkeypatch):
    """Record the length of every text that a chat template renders."""
    sizes, apply = [], PreTrainedTokenizerBase.apply_chat_template

    def counted(*arguments, **keywords):
        sizes.append(len(text := apply(*arguments, **keywords)))
        return text

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", counted)
    return sizes


@pytest.mark.parametrize("name", TEMPLATES)
def test_windows_give_the_rows_and_notes_of_the_whole(load, monkeypatch, tmp_path, rendered, name):
    tokenizer = published(name)
    record = conversation(9, 6, name in ("qwen3", "gptoss")) if name in CALLED else conversation(24)
    if name != "gemma":
        record["messages"].insert(0, {"role": "system", "content": "Be brief."})
    cut = {"max_length": int(load([record], tokenizer).train.lengths.max()) - 300, "truncation_strategy": "middle"}
    rendered.clear()
    got, work = load([record], tokenizer, **cut), sum(rendered)
    monkeypatch.setattr("longspan.dataset.templates.windows.SHORT", 10**6)
    rendered.clear()
    want = load([record], tokenizer, dataset_cache_dir=tmp_path / "other", **cut)
    assert (got.fingerprint(), got.notices) == (want.fingerprint(), want.notices)
    assert work < sum(rendered)  # so the windows were used


@pytest.mark.parametrize("kind", ["chat", "document", "cut", "agent"])
def test_ten_times_the_turns_are_ten_times_the_rendering(load, rendered, kind):
    work = []
    for turns in (40, 400):
        record, options = chat(*["How long?", "90 days."] * turns), {}
        if kind == "document":
            record["messages"][0]["content"] = "Clause. " * 20 * turns
        elif kind == "cut":
            options = {"max_length": 35 * turns, "truncation_strategy": "left"}
        elif kind == "agent":
            step = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "Found."}]
            record["messages"][1:-1] = step * turns
            options = {"tokenizer": published("qwen3")}
        rendered.clear()
        (row,) = load([record], **options).train
        work.append(sum(rendered))
        assert len(trained(row, options.get("tokenizer", byte_tokenizer()))) == turns + (kind == "agent")
    assert work[1] <= 12 * work[0]


def test_a_template_that_numbers_its_turns_is_followed_as_a_whole(load):
    tokenizer = byte_tokenizer(
        CHATML.replace("{{ m.role }}", "{{ '#' * loop.index0 if m.role == 'user' }}{{ m.role }}")
    )
    (row,) = load([chat(*["a", "b"] * 30)], tokenizer).train
    assert "#" * 58 in decoded(row)
    assert trained(row) == [f"b{END}"] * 30


def test_a_message_that_the_template_drops_is_named_by_its_number_in_the_whole(load):
    record = chat(*["a", "b"] * 30)
    record["messages"].insert(40, {"role": "developer", "content": "Be brief."})
    tokenizer = byte_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'developer'"))
    with pytest.raises(Refused, match="developer message 41 that"):
        load([record], tokenizer)
