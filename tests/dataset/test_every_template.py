"""Under every template, a trained reply follows the prompt of inference and ends in a stop token, or is refused."""

import itertools
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from longspan.batch.row import BadRow
from longspan.dataset.encode import Encoder
from longspan.dataset.reading.layouts import read_example
from longspan.options.schema import SftOptions
from longspan.utils.notices import collected
from tests.dataset.published import NAMES, published
from tests.helpers import chat

SCHEMA = {"type": "object", "properties": {"clause": {"type": "string", "description": "Which."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": {"clause": "Seventh"}}}
PLAIN = chat("How long?", "Ninety days.", "And the rent?", "Four thousand.")["messages"]
THOUGHTS = [{}, {"reasoning_content": "Pondering first."}, {}, {"reasoning_content": "Pondering again."}]
CALLING = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Found it.", "tool_call_id": CALL["id"], "name": "look_up"},
    PLAIN[1],
]
CONVERSATIONS = {
    "plain": {"messages": PLAIN},
    "reasoning": {"messages": [message | thought for message, thought in zip(PLAIN, THOUGHTS, strict=True)]},
    "tools": {"messages": CALLING, "tools": TOOLS},
}
# One template for each way in which this can go wrong.
USUAL = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "glm4moe", "glm5", "gptoss", "gemma4_v6"),
    *("deepseek_r1_distill", "cohere2"),
]


def spellings(messages):
    """Return the forms in which a client might pass these messages to the template."""
    choices = [("reasoning_content", "thinking", "reasoning", "inline"), *[(False, True)] * 3]
    for key, arguments_as_text, none_beside_call, as_parts in itertools.product(*choices):
        spelled = json.loads(json.dumps(messages))
        for message in spelled:
            if (thought := message.pop("reasoning_content", None)) and key == "inline":
                message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
            elif thought:
                message[key] = thought
            for call in message.get("tool_calls", ()) if arguments_as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if none_beside_call and "tool_calls" in message:
                message["content"] = None
            elif as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield spelled


def renderings(tokenizer, messages, tools, **arguments):
    for spelled in spellings(messages):
        with suppress(Exception):
            yield tokenizer.apply_chat_template(spelled, tools=tools, tokenize=False, **arguments)


def trained_replies(tokenizer, stops, record, **options):
    """Yield the text before each trained reply, the reply's text, and its last token."""
    encoder = Encoder(tokenizer, len(tokenizer), SftOptions(**options), stop_tokens=stops)
    with collected():
        rows = [row for x in encoder.encode_each(read_example(record, {}).example) for row in x.rows]
    for ids, labels in rows:
        assert (labels[labels != -100] == ids[labels != -100]).all()
        for is_trained, run in itertools.groupby(range(len(ids)), lambda at, labels=labels: labels[at] != -100):
            if is_trained:
                start, *_, last = run
                yield tokenizer.decode(ids[:start]), tokenizer.decode(ids[start : last + 1]), ids[start : last + 1]


def check_trained(tokenizer, stops, record, split_turns, **variables):
    messages, tools = record["messages"], record.get("tools")
    found = list(trained_replies(tokenizer, stops, record, split_turns=split_turns, **variables))
    variables |= {"thinking": True} if variables else {}
    assert len(found) == 2
    for index in (1, 3):
        said = messages[index]["content"] or "Seventh"
        ((before, reply, ids),) = [each for each in found if said in each[1]]
        assert before in renderings(tokenizer, messages[:index], tools, add_generation_prompt=True, **variables)
        assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]
        if split_turns or index == 3:
            assert messages[index].get("reasoning_content", "") in reply
        last_turn = before[before.rindex(messages[index - 1]["content"]) :] + reply
        assert re.findall("</?think>", last_turn) in ([], ["</think>"], ["<think>", "</think>"])
        assert not ("<think>" in reply and "<channel|>" in tokenizer.chat_template)  # Gemma 4 has its own tags


def outcome(name, kind):
    """Return whether the conversation was trained or refused. A refusal's cause is checked against the template."""
    (tokenizer, stops), record = published(name), CONVERSATIONS[kind]
    try:
        for split_turns in (False, True):
            check_trained(tokenizer, stops, record, split_turns)
    except BadRow as refusal:
        cause = str(refusal)
    else:
        return "trained"
    if "--enable_thinking true" in cause:
        prompt = next(renderings(tokenizer, PLAIN[:1], None, add_generation_prompt=True))
        assert prompt.rstrip().endswith(("</think>", "<channel|>"))
        check_trained(tokenizer, stops, record, True, enable_thinking=True)
        return "trained with --enable_thinking true"
    assert kind == "tools", cause
    assert re.search("leaves out|rejected by the chat template", cause), cause
    for text in renderings(tokenizer, CALLING, TOOLS):
        assert not all(part in text for part in ("Finds.", "Seventh", "Found it.")), cause
    return "refused"


@pytest.mark.parametrize("kind", CONVERSATIONS)
@pytest.mark.parametrize("name", USUAL)
def test_a_reply_is_trained_as_it_must_be_generated(name, kind):
    has_no_tools = name in ("cohere2", "deepseek_r1_distill")
    thinks_if_asked = name in ("qwen3_5_nothink", "gemma4_v6")
    wanted = {"tools": "refused" * has_no_tools, "reasoning": "trained with --enable_thinking true" * thinks_if_asked}
    assert outcome(name, kind) == (wanted.get(kind) or "trained")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_so_under_every_template_as_the_manual_counts(kind):
    counts = Counter(outcome(name, kind) for name in NAMES)
    row = [kind, *(counts[x] for x in ("trained", "trained with --enable_thinking true", "refused"))]
    assert f"| {' | '.join(map(str, row))} |" in Path("docs/data.md").read_text()
