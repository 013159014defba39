"""Tool calls, as the published chat templates write them."""

import pytest

from longspan.batch.row import BadRow
from longspan.dataset.encode import Encoder
from longspan.dataset.reading.messages import Conversation
from longspan.options.schema import SftOptions
from longspan.scores.calls import Call, reader_for, same_calls, same_names
from tests.dataset.published import NAMES, published

ARGUMENTS = {"clause": 4, "city": "New York, (NY)", "exact": True, "pages": [1, "ii"], "range": {"a": 1, "b": 2}}
CALLS = [Call("look_up", ARGUMENTS), Call("sign", {})]
SCHEMA = {"description": "", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": call.name} | SCHEMA} for call in CALLS]
ONE_OF_EACH = ("qwen2_5", "llama3_1", "mistral_large_4", "gptoss", "qwen3_coder", "glm4moe", "olmo3_instruct", "gemma4")


def check(name):
    tokenizer, stops = published(name)
    encoder = Encoder(tokenizer, len(tokenizer), SftOptions(), None, stops, trains=False)

    def written(*calls):
        reply = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": x._asdict()} for x in calls],
        }
        return encoder.decode(encoder.written(Conversation([{"role": "user", "content": "?"}, reply], [1], TOOLS), 1))

    wanted = written(CALLS[0])
    read = reader_for(wanted, CALLS[:1])
    assert same_calls(written(Call("look_up", dict(reversed(ARGUMENTS.items())))), wanted, read), name
    for change in ({"clause": 5}, {"exact": 1}, {"city": "New York"}, {"range": {"a": 1, "b": 3}}, {"more": 1}):
        other = written(Call("look_up", ARGUMENTS | change))
        assert same_names(other, wanted, read) and not same_calls(other, wanted, read), (name, change)
    assert not any(same_names(x, wanted, read) for x in (written(Call("look_up_all", ARGUMENTS)), "look_up 4")), name
    if not name.startswith(("llama3", "gptoss")):  # they write one call at most
        read = reader_for(both := written(*CALLS), CALLS)
        assert same_calls(written(*reversed(CALLS)), both, read) and not same_calls(wanted, both, read), name


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_calls_are_compared_by_name_and_arguments_in_any_order(name):
    check(name)


@pytest.mark.exhaustive
def test_every_template_that_writes_calls_is_read():
    checked = 0
    for name in NAMES:
        try:
            check(name)
        except BadRow:  # the template has no tools
            continue
        checked += 1
    assert checked > 80


def test_spacing_prose_and_the_spelling_of_numbers_do_not_matter():
    wanted = '<tool_call>\n{"name": "pay", "arguments": {"sum": 4}}\n</tool_call>'
    read = reader_for(wanted, [Call("pay", {"sum": 4})])
    assert same_calls('I will {try}. {"arguments":"{\\"sum\\":4.0}","name":"pay"}', wanted, read)
    assert not same_calls('{"name": "pay", "arguments": {"sum": "4"}}', wanted, read)
    assert not same_calls('{"name": "pay", "arguments": {"sum": 4}', wanted, read)
    assert reader_for("PAY sum 4", [Call("pay", {"sum": 4})]) is None
