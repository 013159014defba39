"""Converts a list of turns, in any common form, into the messages that chat templates take."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.marks import take_weight
from longspan.dataset.reading.tools import read_calls, read_tools, text_and_calls
from longspan.dataset.reading.traces import Message, as_messages, is_item
from longspan.dataset.reading.values import as_structure, as_text, is_empty, is_media, part_text
from longspan.dataset.visuals.media import Media, media_in
from longspan.utils.notices import notify

CharRange = tuple[int, int]

REASONING = ("reasoning_content", "thinking", "reasoning")  # the keys that templates read
THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)  # reasoning that is written before a reply
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_TEXTS = ("content", "name", *keys.REASONING)
_SPELLINGS = {"from": "role", "value": "content"}
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"), ("question", "answer"))


class Mask(NamedTuple):
    """The parts of a trained reply that are excluded from the loss."""

    content: str  # the reply's text, as it was read
    ranges: tuple[CharRange, ...] = ()  # the masked characters of `content`
    reasoning: bool = False


class Conversation(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the indices of the assistant messages to train on
    tools: list[Any] | None = None
    # How many characters at the start and at the end of the last user message are the question, and not the document.
    # Truncation never cuts them.
    question: tuple[int, int] = (0, 0)
    marks: Mapping[int, bool] = MappingProxyType({})  # by message index: whether it is trained, if the row says so
    masks: Mapping[int, Mask] = MappingProxyType({})
    variables: Mapping[str, Any] = MappingProxyType({})  # passed to the chat template
    weights: Mapping[int, float] = MappingProxyType({})  # by message index: loss weights other than 1
    answers: tuple[str, ...] = ()  # if the last reply is one of several right answers: all of them, that one first
    choices: tuple[str, ...] = ()  # the options of a multiple-choice question, in order and without their letters
    document: str = ""  # the long part of a prompt that other rows may have too. It is tokenised and stored once
    media: Mapping[str, Media] = MappingProxyType({})  # the image or video that each tag in the messages stands for

    def shown(self, messages: list[Message] | None = None) -> list[Media]:
        """Return the images and videos of the messages, or of `messages` in their place, in order."""
        contents = (x["content"] for x in (self.messages if messages is None else messages))
        return [each for content in contents for each in media_in(content, self.media)]

    def after(self, first: Message) -> "Conversation":
        """Return the conversation with `first` inserted as its first message."""
        return self._replace(
            messages=[first, *self.messages],
            replies=[index + 1 for index in self.replies],
            marks={index + 1: mark for index, mark in self.marks.items()},
            masks={index + 1: mask for index, mask in self.masks.items()},
            weights={index + 1: weight for index, weight in self.weights.items()},
        )


class _Part(NamedTuple):
    text: str
    is_reasoning: bool
    mark: bool | None
    weight: float = 1.0  # multiplies the loss, if the part is trained


class _Turn(NamedTuple):
    """One message, which may have been joined from several consecutive messages in the file."""

    message: Message  # without its text, which is in `parts`
    parts: list[_Part]
    call_mark: bool | None
    number: int
    call_weight: float = 1.0


def read_turns(given: Any, what: str) -> list[Message]:
    given = as_structure(given)
    given = [as_structure(turn) for turn in given] if isinstance(given, list) else given
    if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
        raise BadRow(f"has `{what}` that is not a list of objects. Give each a `role` and a `content`")
    turns = []
    for original in given:
        turn = {str(key).lower(): value for key, value in original.items() if value is not None}
        if sides := next((each for each in _PAIRS if turn.keys() == set(each)), None):
            turns += pair(turn[sides[0]], turn[sides[1]])
        else:
            renames = {old: new for old, new in _SPELLINGS.items() if new not in turn}
            turns.append({renames.get(key, key): value for key, value in turn.items()})
    return as_messages(turns)


def are_turns(value: Any) -> bool:
    value = as_structure(value)
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)):
        return False
    return all("role" in turn or {"from", "value"} <= turn.keys() or _is_step(turn) for turn in value)


def _is_step(turn: Message) -> bool:
    """Whether this is an OpenAI Responses item, and not a part of a reply that happens to have the type `reasoning`."""
    return is_item(turn) and not turn.keys() & {"text", "value", "reasoning"}


def pair(question: Any, reply: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def role_of(turn: Message) -> str | None:
    return _ROLES.get(str(turn.get("role")).strip().lower())


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING if isinstance(message.get(key), str)), "")


def read_conversation(turns: list[Message], system: Any, tools: Any, untrained: int = 0) -> Conversation:
    """Check the turns and build a conversation. Replies among the first `untrained` turns are only context."""
    if system is not None:
        if turns and str(turns[0].get("role")).lower() == "system":
            raise BadRow("has both a `system` key and a system message. Keep one")
        turns, untrained = [{"role": "system", "content": system}, *turns], untrained + 1
    messages, replies, marks, masks, weights = [], [], {}, {}, {}
    for index, turn in enumerate(_joined(turns, untrained)):
        message, mark, mask = _finished(turn)
        messages.append(message)
        if mark is not None:
            marks[index] = mark
        if (weight := _weight_of(turn)) != 1:
            weights[index] = weight
        if message["role"] != "assistant":
            if mask:
                raise BadRow(
                    f"asks to train on only a part of message {turn.number}, which is possible only in a reply. "
                    "Train on all of that message or on none of it"
                )
            if message["role"] == "user" and not message["content"].strip():
                raise BadRow(f"has an empty user message, number {turn.number}. Write the question")
            if mark:
                notify("A prompt is marked for training, so its tokens count in the loss.")
        elif mark is not False and turn.number > untrained:
            if not message["content"].strip() and "tool_calls" not in message:
                raise BadRow(f"has an empty reply in message {turn.number}. Write the reply")
            replies.append(index)
            if mask:
                masks[index] = mask
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("has no assistant message, so no labels to train on. Add the reply")
    return Conversation(messages, replies, read_tools(tools), marks=marks, masks=masks, weights=weights)


def _joined(given: list[Message], untrained: int) -> list[_Turn]:
    """Join consecutive assistant messages into one turn.

    Data sets split a reply to mask its parts separately, or to give each tool call a message.
    """
    turns: list[_Turn] = []
    for number, each in enumerate(given, 1):
        turn, is_call = _turn(each, number), str(each.get("role")).lower().endswith("_call")
        if not (turns and _goes_on(turns[-1].message, turn.message, is_call)):
            turns.append(turn)
            continue
        last = turns.pop()
        parts = [part._replace(mark=False) for part in last.parts] if last.number <= untrained < number else last.parts
        message = last.message | turn.message
        if "tool_calls" in last.message:
            if (last.call_mark is False, last.call_weight) != (turn.call_mark is False, turn.call_weight):
                raise _unlike(number)
            message["tool_calls"] = last.message["tool_calls"] + turn.message["tool_calls"]
        if not is_call:
            notify("A reply is written as several messages, which are joined into one.")
        turns.append(_Turn(message, parts + turn.parts, turn.call_mark, number, turn.call_weight))
    return turns


def _goes_on(last: Message, message: Message, is_call: bool) -> bool:
    if not last["role"] == message["role"] == "assistant":
        return False
    is_same_speaker = all(last[key] == message[key] for key in last.keys() & message.keys())
    return is_call or ("tool_calls" not in last and is_same_speaker)


def _turn(given: Message, number: int) -> _Turn:
    what, said = f"message {number}", given.get("role")
    if (role := role_of(given)) is None:
        raise BadRow(f"has the role {said!r} in {what}. Use system, developer, user, assistant or tool")
    message = {key: value for key, value in given.items() if key == "content" or not is_empty(value)} | {"role": role}
    if media := next((key for key, value in message.items() if key not in _TEXTS and is_media(key, value)), None):
        raise BadRow(f"has `{media}` in {what}. The model would never see it there: make it a part of `content`")
    weight = take_weight(message, what)
    if str(said).lower().endswith("_call"):
        calls = message.pop("content", None)
        if isinstance(calls, str) and (thought := THOUGHT.match(calls)):
            calls, message[REASONING[0]] = calls[thought.end() :], thought[1].strip()
        message["content"], message["tool_calls"] = text_and_calls(calls)
    elif "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        message["tool_calls"] = read_calls(message["tool_calls"], what)

    thoughts = [message.pop(key) for key in keys.REASONING if key in message]
    parts = [_weighed(text, True, weight) for text in dict.fromkeys(as_text(each, what) for each in thoughts)]
    content = message.pop("content", "" if "tool_calls" in message or parts else None)
    parts += [_part(each, weight, what) for each in (content if isinstance(content, list) else [content])]
    return _Turn(message, parts, None if weight is None else weight > 0, number, weight or 1.0)


def _part(given: Any, weight: float | None, what: str) -> _Part:
    """Read one part of a message's content. The part's own weight, if it has one, overrides the message's."""
    if not isinstance(given, dict):
        return _weighed(as_text(given, what), False, weight)
    own = take_weight(dict(given), f"a part of {what}")
    is_reasoning = given.get("type") in REASONING
    if is_reasoning:
        given = given | {"type": "text"} | ({"text": given[given["type"]]} if given["type"] in given else {})
    text = part_text(given, what)
    return _weighed(text, is_reasoning, weight if own is None else own)


def _weighed(text: str, is_reasoning: bool, weight: float | None) -> _Part:
    return _Part(text, is_reasoning, None if weight is None else weight > 0, weight or 1.0)


def _weight_of(turn: _Turn) -> float:
    """Return the loss weight of a turn. All its trained parts must have the same weight."""
    found = {part.weight for part in turn.parts if part.text and part.mark is not False}
    found |= {turn.call_weight} if "tool_calls" in turn.message and turn.call_mark is not False else set()
    if len(found) > 1:
        raise BadRow(f"weighs the parts of message {turn.number} differently. Give each 0, or one weight for all")
    if found - {1} and turn.message["role"] != "assistant":
        raise BadRow(f"has a weight other than 0 or 1 in message {turn.number}, which is not a reply. Use 0 or 1 there")
    return found.pop() if found else 1.0


def _finished(turn: _Turn) -> tuple[Message, bool | None, Mask | None]:
    """Join a turn's parts into a message.

    Returns the message, whether it is trained (None if the row does not say), and a mask if only some parts are.
    """
    content, reasoning, ranges = "", "", []
    for part in turn.parts:
        if part.is_reasoning:
            reasoning += part.text
        else:
            if part.text and part.mark is False:
                ranges.append((len(content), len(content) + len(part.text)))
            content += part.text
    if reasoning.strip() and content.lstrip().startswith(reasoning.strip()):  # a copy of the reply's beginning
        reasoning = ""
    message = turn.message | {"content": content} | ({REASONING[0]: reasoning} if reasoning else {})
    parts = [part for part in turn.parts if part.text] or turn.parts
    has_calls, is_reply = "tool_calls" in message, message["role"] == "assistant"
    marks = {part.mark for part in parts} | ({turn.call_mark} if has_calls else set())
    trained = {is_reply if mark is None else mark for mark in marks}
    if len(trained) < 2:
        return message, None if marks <= {None} else trained.pop(), None
    if has_calls and turn.call_mark is False:
        raise _unlike(turn.number)
    thought_marks = {part.mark is False for part in parts if part.is_reasoning}
    if len(thought_marks) > 1:
        raise BadRow(f"masks only a part of the reasoning in message {turn.number}. Mask all or none of it")
    return message, True, Mask(content, tuple(ranges), True in thought_marks)


def _unlike(number: int) -> BadRow:
    return BadRow(f"has a call in message {number} that is weighted unlike the rest of its turn. Weight them alike")
