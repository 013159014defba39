"""Short conversations that stand for parts of a long one, so that finding its messages takes linear time.

A window holds a few messages of its own, and around them those that templates look at: the neighbours, the first round
and the last. Its text is cut where replies end. The windows are used only if their pieces, joined, are exactly the text
of the whole conversation.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import CharRange, Conversation, Message

SHORT = 32  # messages, up to which a conversation is its own window
_OWN = 8  # the fewest messages that a window has of its own
_EDGE = 100  # characters that are kept at each end of a distant prompt


class Window(NamedTuple):
    conversation: Conversation
    text: str
    own: dict[int, int]  # from a message's index in the whole conversation to its index here
    piece: CharRange  # of `text`, that is also in the whole text
    shift: int = 0  # from a position in that piece to the same one in the whole text

    def in_whole(self, span: CharRange) -> CharRange | None:
        is_inside = self.piece[0] <= span[0] and span[1] <= self.piece[1]
        return (span[0] + self.shift, span[1] + self.shift) if is_inside else None


def whole_window(conversation: Conversation, text: str) -> Window:
    return Window(conversation, text, {index: index for index in range(len(conversation.messages))}, (0, len(text)))


def cut_windows(
    conversation: Conversation,
    text: str,
    render: Callable[[Conversation], str],
    end_of_reply: Callable[[Conversation, int, str], int],
) -> list[Window]:
    """Every message is one window's own. If the template cannot be followed in parts, there is one window."""
    messages, whole = conversation.messages, [whole_window(conversation, text)]
    if len(messages) <= SHORT:
        return whole
    outline, windows, done = _Outline(messages), [], 0
    for own in _stretches(messages):
        chosen = outline.around(own)
        places = {index: place for place, index in enumerate(chosen)}
        shown = [messages[x] if own.start - 1 <= x <= own.stop else _shortened(messages[x]) for x in chosen]
        part = conversation._replace(messages=shown, replies=[])
        try:
            rendered = render(part)
            start = end_of_reply(part, places[own.start - 1], rendered) if own.start else 0
            stop = end_of_reply(part, places[own.stop - 1], rendered) if own.stop < len(messages) else len(rendered)
        except BadRow:
            return whole
        if stop < start or not text.startswith(rendered[start:stop], done):
            return whole
        windows.append(Window(part, rendered, {index: places[index] for index in own}, (start, stop), done - start))
        done += stop - start
    return windows if done == len(text) else whole


def _stretches(messages: list[Message]) -> Iterator[range]:
    """Each but the last ends with a reply."""
    start = 0
    for index, message in enumerate(messages[:-1]):
        if message["role"] == "assistant" and index + 1 - start >= _OWN:
            yield range(start, index + 1)
            start = index + 1
    yield range(start, len(messages))


class _Outline:
    """A round begins with the user, and has a turn for each time that the assistant goes on after a tool's result.

    Whole rounds may be left out, and a round's inner turns: roles still alternate, and calls keep their results.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._turns: list[range] = []
        self._rounds: list[list[int]] = []  # for each turn, the numbers of its round's turns
        self._turn_of: list[int] = []  # for each message
        for index, (before, role) in enumerate(pairwise([None, *(message["role"] for message in messages)])):
            begins_round = before is None or (role == "user" and before in ("assistant", "tool"))
            if begins_round or (role == "assistant" and before == "tool"):
                self._rounds.append([] if begins_round else self._rounds[-1])
                self._rounds[-1].append(len(self._turns))
                self._turns.append(range(index, index))
            self._turns[-1] = range(self._turns[-1].start, index + 1)
            self._turn_of.append(len(self._turns) - 1)

    def around(self, own: range) -> list[int]:
        """The messages of a window, in order."""
        last = len(self._turns) - 1
        near = range(max(0, self._turn_of[max(0, own.start - 1)] - 1), min(last, self._turn_of[own.stop - 1] + 1) + 1)
        turns = {0, *near, last}
        turns |= {self._rounds[turn][end] for turn in turns for end in (0, -1)}
        return [index for turn in sorted(turns) for index in self._turns[turn]]


def _shortened(message: Message) -> Message:
    """A long document at the start would otherwise be rendered with every window."""
    content = message["content"]
    if message["role"] not in ("user", "tool") or len(content) <= 2 * _EDGE:
        return message
    return message | {"content": content[:_EDGE] + content[-_EDGE:]}
