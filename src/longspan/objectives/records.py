"""Reads preference data. Each reply of a record is joined to the prompt, and read as an ordinary `sft` record."""

from collections.abc import Mapping
from typing import Any

from longspan.batch.row import IGNORE, BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.layouts import Reading, Tokens, read_example, take_row_weight
from longspan.dataset.reading.marks import as_number, looks_like_mark
from longspan.dataset.reading.messages import Conversation, Message, are_turns, read_turns, role_of
from longspan.dataset.reading.traces import transcript_turns
from longspan.dataset.reading.values import as_structure, is_blank, is_broken_list
from longspan.utils.text import some

Side = Tokens | Conversation

_WEIGHTED = "has a weight other than 0 or 1, which only `sft` obeys. Remove it, or drop it with --columns"
_OF_PROMPT = (*keys.DOCUMENTS, *keys.QUESTIONS, "input")


def read_preference(given: dict[str, Any], spelled: Mapping[str, str], takes_verdicts: bool) -> Reading:
    """Read a record into a `Reading` whose `replies` are the chosen and the rejected reply.

    With `takes_verdicts` (KTO), a record may instead have one reply and a good/bad label. The other reply is then None.
    """
    fields = Fields(given, spelled)
    verdict = fields.one_of(keys.VERDICTS)
    if fields.has(keys.PAIRED) or (given.keys() & keys.PAIRED and not (takes_verdicts and verdict)):
        if verdict and as_number(fields.left[verdict]) in (0, -1):
            raise BadRow(
                f"has {fields.shown(verdict)} beside a chosen and a rejected reply, which take no label. "
                f"Drop it with {fields.flag({verdict: DROPPED})}"
            )
        reading = _pair_of_ids(fields) if fields.has(keys.PAIRED_IDS) else _pair(fields, spelled)
        return reading._replace(replies=tuple(map(_last_reply, reading.replies))) if takes_verdicts else reading
    if not takes_verdicts:
        if verdict:
            raise BadRow(f"has {fields.shown(verdict)} and one reply, which is data for KTO. Add --rlhf_type kto")
        raise BadRow(
            f"has no `rejected` reply. Its keys are {some(list(map(fields.name, fields.left)), 20)}. Add one, name the "
            """two replies with --columns '{"BETTER": "chosen", "WORSE": "rejected"}', or use `longspan sft`"""
        )
    if not verdict or as_number(fields.left[verdict]) not in (1, 0, -1):
        found = fields.shown(verdict) if verdict else "no `label`"
        raise BadRow(f"has {found}, and KTO needs to know whether its reply is good. Give `label` as true or false")
    reading, side = read_side({key: value for key, value in given.items() if key != verdict}, spelled)
    sides = _last_reply(side), None
    replies = sides if as_number(fields.left[verdict]) == 1 else sides[::-1]
    return reading._replace(replies=replies, layout=f"{reading.layout} + {verdict}")


def _last_reply(side: Side | None) -> Side | None:
    return side._replace(replies=side.replies[-1:]) if isinstance(side, Conversation) else side


def _pair(fields: Fields, spelled: Mapping[str, str]) -> Reading:
    good, bad = fields.one_of(keys.CHOSEN), fields.one_of(keys.REJECTED)
    for key, names in ((good, keys.CHOSEN), (bad, keys.REJECTED)):
        named = key or next((name for name in names if name in fields.given), None)
        if named and is_blank(fields.given[named]) and (key or names is keys.REJECTED or not _has_reply(fields)):
            raise BadRow(f"has an empty `{fields.name(named)}`. Write the reply")
    if not bad:
        raise BadRow(f"has `{fields.name(str(good))}` and no `rejected`. Add the worse reply")
    rest = {key: value for key, value in fields.left.items() if key not in (good, bad)}
    # In a record without `chosen`, the ordinary answer and reasoning keys hold the chosen reply.
    own = [key for key in rest if key in (*keys.ANSWERS, *keys.REASONING)]
    for key in own:
        if good and rest[key] not in (fields.left[good], fields.left[bad]):
            raise BadRow(
                f"has {fields.shown(key)} beside its two replies. Give it a role, as with "
                f"{fields.flag({key: 'context'})}, or drop it with {fields.flag({key: DROPPED})}"
            )
    prompt = {key: value for key, value in rest.items() if key not in own}
    records = [_with_reply(prompt, fields.left[key], stands_alone=not good) if key else rest for key in (good, bad)]
    empty = {key: x for key, x in fields.given.items() if key in _OF_PROMPT and key not in fields.left}
    (reading, chosen), (_, rejected) = (read_side(empty | record, spelled) for record in records)
    if not (isinstance(chosen, Conversation) and isinstance(rejected, Conversation)):
        raise BadRow(f"has `input_ids` beside `{fields.name(bad)}`. Give tokens as {', '.join(keys.PAIRED_IDS)}")
    first = _first_difference(chosen, rejected)
    sides = (side._replace(replies=[index for index in side.replies if index >= first]) for side in (chosen, rejected))
    used = [key for key in fields.left if fields.name(key) not in reading.unused]
    return reading._replace(replies=tuple(sides), layout=" + ".join(used))


def _has_reply(fields: Fields) -> bool:
    return fields.has({*keys.TURNS, *keys.ANSWERS})


def read_side(record: dict[str, Any], spelled: Mapping[str, str]) -> tuple[Reading, Side]:
    reading = read_example(record, spelled, wants_text=True)
    if not isinstance(side := reading.example, Tokens | Conversation):
        raise BadRow("is plain text, with no reply to judge. Give a `prompt` and a `completion`, or `messages`")
    if reading.weight != 1 or side.weights:
        raise BadRow(_WEIGHTED)
    return reading, side


def _with_reply(record: dict[str, Any], reply: Any, stands_alone: bool) -> dict[str, Any]:
    """Return the record with `reply` in place of its last reply.

    `reply` may be text, one message, several messages or a whole conversation. With `stands_alone`, a whole
    conversation replaces the record's messages. Otherwise it is appended to them, unless it repeats them.
    """
    turns = _as_turns(reply)
    listed = (
        key for key in record if key in keys.TURNS or (key in (*keys.QUESTIONS, "input") and are_turns(record[key]))
    )
    history = next(listed, None)
    before = read_turns(record[history], history) if history else []
    rest = {key: value for key, value in record.items() if key != history}
    if turns and role_of(turns[0]) != "assistant":
        return rest | {"messages": turns if stands_alone else _after(before, turns)}
    if history:
        while history in keys.TURNS and before and role_of(before[-1]) == "assistant":
            before.pop()
        return rest | {"messages": before + (turns or [{"role": "assistant", "content": reply}])}
    if rest.keys().isdisjoint(_OF_PROMPT):
        raise BadRow("has two replies and no prompt. Give it as `prompt`, or write both as whole lists of messages")
    if turns and (len(turns) > 1 or turns[0].keys() - {"role", "content"}):
        asked = next((key for key in keys.QUESTIONS if key in rest), None)
        return rest | {asked: [{"role": "user", "content": rest[asked]}], "completion": turns} if asked else rest
    return rest | {"response": turns[0].get("content") if turns else reply}


def _after(history: list[Message], turns: list[Message]) -> list[Message]:
    """Append `turns` to `history`, unless `turns` already repeats it. Either list may hold the system message."""
    systems = [[turn for turn in each[:1] if role_of(turn) == "system"] for each in (history, turns)]
    earlier, own = history[len(systems[0]) :], turns[len(systems[1]) :]
    if all(systems) and _said(systems[0]) != _said(systems[1]):
        raise BadRow("has one system message in its prompt, and another before a reply. Keep one")
    if _said(earlier[:1]) == _said(own[:1]):
        asked = _said(earlier[:-1] if earlier and role_of(earlier[-1]) == "assistant" else earlier)
        if _said(own)[: len(asked)] != asked:
            raise BadRow("has different prompts in its own messages and before a reply. Give one")
        earlier = []
    return [*(systems[0] or systems[1]), *earlier, *own]


def _said(turns: list[Message]) -> list[tuple[str | None, Any]]:
    return [(role_of(turn), turn.get("content")) for turn in turns]


def _as_turns(reply: Any) -> list[Message]:
    """Return a reply as a list of messages, or an empty list if it is plain text (which may look like JSON)."""
    if is_broken_list(reply):
        raise BadRow("has a list of messages that cannot be read. Save the table as JSONL or Parquet")
    if isinstance(reply, str) and reply.startswith("\n\nHuman:"):
        return transcript_turns(reply, is_prompt=False)
    listed = [reply] if isinstance(reply, dict) else reply
    turns = read_turns(listed, "a reply") if are_turns(listed) else []
    return [] if isinstance(reply, str) and not all(map(role_of, turns)) else turns


def _first_difference(chosen: Conversation, rejected: Conversation) -> int:
    """Return the index of the first message in which the two conversations differ. It must be a reply."""
    pairs = enumerate(zip(chosen.messages, rejected.messages, strict=False))
    first = next((index for index, (one, other) in pairs if one != other), None)
    if first is None:
        if len(chosen.messages) == len(rejected.messages):
            raise BadRow("has the same reply as chosen and as rejected. Remove the row")
        raise BadRow("has one conversation that only continues the other. Give two different replies to one prompt")
    if any(side.messages[first]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRow(
            f"has different prompts for its chosen and rejected reply, from message {first + 1}. "
            "Give both the same prompt"
        )
    return first


def _pair_of_ids(fields: Fields) -> Reading:
    prompt, *replies = columns = [as_structure(fields.take(key)) for key in keys.PAIRED_IDS]
    for key, column in zip(keys.PAIRED_IDS, columns, strict=True):
        if not (isinstance(column, list) and set(map(type, column)) == {int}):
            raise BadRow(f"has no list of whole numbers as `{key}`. Mend the row")
    fields.check_no_media()
    if take_row_weight(fields) != 1:
        raise BadRow(_WEIGHTED)
    if mask := next((key for key, value in fields.left.items() if looks_like_mark(key, as_structure(value))), None):
        raise BadRow(f"has {fields.shown(mask)}, a mask that is not read. Drop it with {fields.flag({mask: DROPPED})}")
    chosen, rejected = (Tokens(prompt + reply, [IGNORE] * len(prompt) + reply) for reply in replies)
    return Reading(chosen, " + ".join(fields.taken), set(map(fields.name, fields.left)), replies=(chosen, rejected))
