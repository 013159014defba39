"""Cuts a long conversation into short windows, so that locating all its messages takes linear time.

Locating a message takes one rendering, so using the whole conversation each time would take quadratic time. A window is
a short conversation that owns a few consecutive messages. It also has the messages that a template may look at: their
neighbours, the first round and the last round. Each window's text is cut where replies end. Windows are used only if
the pieces, joined, are exactly the text of the whole conversation.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import CharRange, Conversation, Message

SHORT = 32  # a conversation of up to this many messages is not cut
_OWN = 8  # each window but the last owns at least this many messages
_EDGE = 100  # a long prompt that is only context in a window keeps this many characters at each end


class Window(NamedTuple):
    conversation: Conversation
    text: str
    own: dict[int, int]  # from a message's index in the whole conversation to its index here
    piece: CharRange  # the part of `text` that is also in the whole conversation's text
    shift: int = 0  # add this to a position in `piece` to get the position in the whole text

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
    """Return windows such that each message is owned by exactly one.

    If the windows' texts do not add up to the whole text, return the whole conversation as a single window.
    """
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
    """Yield the ranges of messages that the windows own. Each range but the last ends with a reply."""
    start = 0
    for index, message in enumerate(messages[:-1]):
        if message["role"] == "assistant" and index + 1 - start >= _OWN:
            yield range(start, index + 1)
            start = index + 1
    yield range(start, len(messages))


class _Outline:
    """Groups messages into rounds and turns, to decide which ones a window can leave out.

    A round begins with a user message. Within it, a new turn begins whenever the assistant continues after a tool's
    result. A window may leave out whole rounds, or the middle turns of a round: roles then still alternate, and tool
    calls keep their results.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._turns: list[range] = []
        self._rounds: list[list[int]] = []  # for each turn, the indices of all turns in its round
        self._turn_of: list[int] = []  # for each message, the index of its turn
        for index, (before, role) in enumerate(pairwise([None, *(message["role"] for message in messages)])):
            begins_round = before is None or (role == "user" and before in ("assistant", "tool"))
            if begins_round or (role == "assistant" and before == "tool"):
                self._rounds.append([] if begins_round else self._rounds[-1])
                self._rounds[-1].append(len(self._turns))
                self._turns.append(range(index, index))
            self._turns[-1] = range(self._turns[-1].start, index + 1)
            self._turn_of.append(len(self._turns) - 1)

    def around(self, own: range) -> list[int]:
        """Return the indices of all messages in the window that owns `own`, in order."""
        last = len(self._turns) - 1
        near = range(max(0, self._turn_of[max(0, own.start - 1)] - 1), min(last, self._turn_of[own.stop - 1] + 1) + 1)
        turns = {0, *near, last}
        turns |= {self._rounds[turn][end] for turn in turns for end in (0, -1)}
        return [index for turn in sorted(turns) for index in self._turns[turn]]


def _shortened(message: Message) -> Message:
    """Cut the middle out of a long prompt, or a document at the start would be rendered again for every window."""
    content = message["content"]
    if message["role"] not in ("user", "tool") or len(content) <= 2 * _EDGE:
        return message
    return message | {"content": content[:_EDGE] + content[-_EDGE:]}
