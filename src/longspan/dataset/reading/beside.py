"""Reads the keys beside a conversation's turns: system prompt, tools, reasoning, masks and a good/bad label."""

from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.marks import as_number, take_weight, weight_of
from longspan.dataset.reading.messages import REASONING, THOUGHT, Conversation, Message, read_conversation, role_of
from longspan.dataset.reading.values import as_structure, as_text

# Values of a `reasoning` column that is a setting, and not the reasoning itself.
_SWITCHES = ("on", "off", "true", "false", "low", "medium", "high")
_TURN_MASKS = (*keys.WEIGHTS, *keys.WEIGHT_LISTS)


def conversation_of(fields: Fields, turns: list[Message], untrained: int = 0) -> Conversation:
    """Build a conversation from `turns` and the keys beside them. The first `untrained` turns are only context."""
    check_verdict(fields)
    turns = _with_reasoning(fields, _with_masks(fields, turns))
    has_instructions = isinstance(fields.left.get("instructions"), str)  # the system prompt of OpenAI's Responses
    system = fields.take(fields.one_of((*keys.SYSTEM, "instructions") if has_instructions else keys.SYSTEM))
    tools = fields.take(fields.one_of(keys.TOOLS))
    conversation = read_conversation(turns, system, tools, untrained)
    return conversation._replace(variables=_variables(fields))


def check_verdict(fields: Fields) -> None:
    for key in keys.VERDICTS:
        if (verdict := as_number(fields.left.get(key))) == 1:
            del fields.left[key]
        elif verdict in (0, -1):
            raise BadRow(
                f"has {fields.shown(key)}, so it is preference data, and `sft` would learn the bad reply. "
                "Use `longspan rlhf --rlhf_type kto`, or keep only the good rows. "
                f"If the key means something else, drop it with {fields.flag({key: DROPPED})}"
            )


def _with_masks(fields: Fields, turns: list[Message]) -> list[Message]:
    """Apply any list of weights beside the turns, such as `loss_mask`. It has one value per turn or per reply."""
    for key in [key for key in _TURN_MASKS if isinstance(as_structure(fields.left.get(key)), list)]:
        marks, what = as_structure(fields.take(key)), f"`{fields.name(key)}`"
        replies = [index for index, turn in enumerate(turns) if role_of(turn) == "assistant"]
        if len(marks) not in (len(turns), len(replies)):
            raise BadRow(
                f"has {len(marks)} values in {what} for {len(turns)} turns. Give one for each turn or for each reply"
            )
        turns = [dict(turn) for turn in turns]
        for index, mark in zip(range(len(turns)) if len(marks) == len(turns) else replies, marks, strict=True):
            own = take_weight(turns[index], f"message {index + 1}")
            listed = weight_of(keys.WEIGHT_LISTS.get(key, key), mark, what)
            turns[index]["loss_weight"] = listed * (1 if own is None else own)
    return turns


def _with_reasoning(fields: Fields, turns: list[Message]) -> list[Message]:
    """Attach the record's reasoning column, if it has one, to the last reply."""
    named = [key for key in keys.REASONING if key in fields.left and not _is_switch(fields.left[key])]
    if not (turns and role_of(turns[-1]) == "assistant" and (key := fields.one_of(named))):
        return turns
    reply, reasoning = turns[-1], fields.text(key)
    reasoning = found[1] if (found := THOUGHT.fullmatch(reasoning)) else reasoning
    own = [as_text(reply[name], "the reasoning") for name in keys.REASONING if reply.get(name)]
    if isinstance(content := reply.get("content"), str) and THOUGHT.match(content):
        own.append(content)
    if any(reasoning.strip() in each for each in own) or (isinstance(content, str) and content.startswith(reasoning)):
        return turns
    if own:
        raise BadRow(
            f"has {fields.shown(key)}, and other reasoning in its reply. Drop it with {fields.flag({key: DROPPED})}"
        )
    return [*turns[:-1], reply | {REASONING[0]: reasoning.strip()}]


def _is_switch(value: Any) -> bool:
    is_setting = isinstance(value, dict) and not value.keys().isdisjoint(("effort", "budget_tokens"))
    return (
        isinstance(value, int | float) or is_setting or (isinstance(value, str) and value.strip().lower() in _SWITCHES)
    )


def _variables(fields: Fields) -> dict[str, Any]:
    variables = as_structure(fields.take("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise BadRow("has `chat_template_kwargs` that is not an object. Mend the row")
    variables = variables | {key: fields.take(key) for key in keys.TEMPLATE_VARIABLES if key in fields.left}
    if (thinks := as_number(variables.get("enable_thinking"))) is not None:  # CSV gives it as text
        variables["enable_thinking"] = bool(thinks)
    return variables
