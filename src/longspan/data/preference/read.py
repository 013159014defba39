"""A preference record, read as one ordinary record for each of its replies."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from longspan.data.reading import keys
from longspan.data.reading.fields import Fields
from longspan.data.reading.layouts import Preference, Reading, Tokens, read_example
from longspan.data.reading.marks import as_number
from longspan.data.reading.messages import Conversation, Message, are_turns, read_turns, role_of
from longspan.data.reading.records import Reader
from longspan.data.reading.values import as_structure, is_blank
from longspan.data.row import BadRow
from longspan.labels import IGNORE

Side = Tokens | Conversation


def reader_for(rlhf_type: str | None) -> Reader:
    return partial(_read, takes_verdicts=rlhf_type == "kto") if rlhf_type else read_example


def _read(given: dict[str, Any], spelled: Mapping[str, str], notes: set[str], takes_verdicts: bool) -> Reading:
    fields = Fields(given, spelled, notes)
    verdict = fields.one_of(keys.VERDICTS)
    if fields.has(keys.PAIRED) or (given.keys() & keys.PAIRED and not (takes_verdicts and verdict)):
        return _pair(fields, spelled)
    if not takes_verdicts:
        if verdict:
            raise BadRow(f"has {fields.shown(verdict)} and one reply, which is data for KTO. Add --rlhf_type kto")
        raise BadRow("has no `rejected`, `rejected_response` or `rejected_messages`. Add one, or use `longspan sft`")
    if not verdict or as_number(fields.left[verdict]) not in (1, 0, -1):
        found = fields.shown(verdict) if verdict else "no `label`"
        raise BadRow(f"has {found}, and KTO needs to know whether its reply is good. Give `label` as true or false")
    reading, side = _side({key: value for key, value in given.items() if key != verdict}, spelled, notes)
    side = side._replace(replies=side.replies[-1:]) if isinstance(side, Conversation) else side
    example = Preference(side, None) if as_number(fields.left[verdict]) == 1 else Preference(None, side)
    return Reading(example, f"{reading.layout} + {verdict}", reading.unused)


def _pair(fields: Fields, spelled: Mapping[str, str]) -> Reading:
    if fields.has(keys.PAIRED_IDS):
        return _pair_of_ids(fields)
    good, bad = fields.one_of(keys.CHOSEN), fields.one_of(keys.REJECTED)
    for key, names in ((good, keys.CHOSEN), (bad, keys.REJECTED)):
        named = key or next((name for name in names if name in fields.given), None)
        if named and is_blank(fields.given[named]) and (key or names is keys.REJECTED or not _has_reply(fields)):
            raise BadRow(f"has an empty `{fields.name(named)}`. Write the reply")
    if not bad:
        raise BadRow(f"has `{fields.name(str(good))}` and no `rejected`. Add the worse reply")
    rest = {key: value for key, value in fields.left.items() if key not in (good, bad)}
    records = _with_reply(rest, fields.left[good]) if good else rest, _with_reply(rest, fields.left[bad])
    (reading, chosen), (_, rejected) = (_side(record, spelled, fields.notes) for record in records)
    if not (isinstance(chosen, Conversation) and isinstance(rejected, Conversation)):
        raise BadRow(f"has `input_ids` beside `{fields.name(bad)}`. Give tokens as {', '.join(keys.PAIRED_IDS)}")
    first = _first_difference(chosen, rejected)
    sides = (side._replace(replies=[index for index in side.replies if index >= first]) for side in (chosen, rejected))
    used = [key for key in fields.left if fields.name(key) not in reading.unused]
    return Reading(Preference(*sides), " + ".join(used), reading.unused)


def _has_reply(fields: Fields) -> bool:
    return fields.has({*keys.TURNS, *keys.ANSWERS})


def _side(record: dict[str, Any], spelled: Mapping[str, str], notes: set[str]) -> tuple[Reading, Side]:
    reading = read_example(record, spelled, notes)
    if not isinstance(side := reading.example, Tokens | Conversation):
        raise BadRow("is plain text, with no reply to judge. Give a `prompt` and a `completion`, or `messages`")
    if reading.weight != 1 or side.weights:
        raise BadRow("has a weight other than 0 or 1, which only `sft` obeys. Remove it, or drop it with --columns")
    return reading, side


def _with_reply(record: dict[str, Any], reply: Any) -> dict[str, Any]:
    """With `reply` in place of its own last one. That may be text, a message, several, or a whole conversation."""
    turns = _as_turns(reply)
    history = next((key for key in (*keys.TURNS, *keys.QUESTIONS) if are_turns(record.get(key))), None)
    rest = {key: value for key, value in record.items() if key not in (*keys.ANSWERS, history)}
    if turns and role_of(turns[0]) != "assistant":
        before = read_turns(record[history], history) if history in keys.QUESTIONS else []
        return rest | {"messages": turns if turns[: len(before)] == before else before + turns}
    if history:
        before = read_turns(record[history], history)
        while history in keys.TURNS and before and role_of(before[-1]) == "assistant":
            before.pop()
        return rest | {"messages": before + (turns or [{"role": "assistant", "content": reply}])}
    if rest.keys().isdisjoint((*keys.QUESTIONS, *keys.DOCUMENTS, "input")):
        raise BadRow("has two replies and no prompt. Give it as `prompt`, or write both as whole lists of messages")
    if turns and (len(turns) > 1 or turns[0].keys() - {"role", "content"}):
        asked = next((key for key in keys.QUESTIONS if key in rest), None)
        return rest | {asked: [{"role": "user", "content": rest[asked]}], "completion": turns} if asked else rest
    return rest | {"response": turns[0].get("content") if turns else reply}


def _as_turns(reply: Any) -> list[Message]:
    """No turns for text."""
    listed = [value] if isinstance(value := as_structure(reply), dict) else value
    return read_turns(listed, "a reply") if are_turns(listed) else []


def _first_difference(chosen: Conversation, rejected: Conversation) -> int:
    """The message from which on the two are compared."""
    pairs = enumerate(zip(chosen.messages, rejected.messages, strict=False))
    first = next((index for index, (one, other) in pairs if one != other), None)
    if first is None:
        if len(chosen.messages) == len(rejected.messages):
            raise BadRow("has the same reply as chosen and as rejected. Remove the row")
        raise BadRow("has one conversation that only goes on where the other ends. Give two replies to one prompt")
    if any(side.messages[first]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRow(
            f"has different prompts for its chosen and rejected reply, from message {first + 1}. Give both one"
        )
    return first


def _pair_of_ids(fields: Fields) -> Reading:
    prompt, *replies = columns = [as_structure(fields.take(key)) for key in keys.PAIRED_IDS]
    for key, column in zip(keys.PAIRED_IDS, columns, strict=True):
        if not (isinstance(column, list) and set(map(type, column)) == {int}):
            raise BadRow(f"has no list of whole numbers as `{key}`. Mend the row")
    chosen, rejected = (Tokens(prompt + reply, [IGNORE] * len(prompt) + reply) for reply in replies)
    return Reading(Preference(chosen, rejected), " + ".join(fields.taken), set(map(fields.name, fields.left)))
