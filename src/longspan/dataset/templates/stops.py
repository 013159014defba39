"""Finds the tokens that stop generation, and the one that ends each reply."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import Conversation, Message
from longspan.dataset.templates.render import A_CALL, A_REPLY, Renderer, with_marker
from longspan.utils.errors import Refused


class Ending(NamedTuple):
    """The text that follows a reply's content, or the arguments of its last tool call."""

    lead: str  # the text before the stop token
    stop: str  # the stop token's text; empty if the tokenizer has none
    tail: str  # all that the template writes after the content, if this reply is the last message

    @property
    def is_written(self) -> bool:
        return self.tail.startswith(self.lead + self.stop)

    def close(self, text: str) -> tuple[str, int] | None:
        """Make sure that `text`, which ends with the reply, has the stop token.

        Returns the text and the position just after that token, or None if the text does not end as expected.
        """
        if self.is_written:
            rest = self.tail[len(self.lead) :]
            return (text, len(text) - len(rest) + len(self.stop)) if text.endswith(rest) else None
        bare = self.tail.rstrip()
        closed = text.removesuffix(self.tail[len(bare) :]) + self.lead[len(bare) :] + self.stop
        return closed, len(closed)


class Stops:
    def __init__(self, renderer: Renderer, tokenizer: PreTrainedTokenizerBase, declared: Sequence[int]) -> None:
        """`declared` are the stop tokens in the model's generation_config.json."""
        self._renderer, self._eos = renderer, tokenizer.eos_token or ""
        self._added = {x.content: token for token, x in tokenizer.added_tokens_decoder.items() if x.content.strip()}
        named = [token for token in (*declared, tokenizer.eos_token_id) if token is not None]
        self._declared = {text: token for token in named if (text := tokenizer.decode([token])).strip()}

    @cached_property
    def of_template(self) -> dict[str, int]:
        """The tokens that end replies and tool calls in this template, but that the model does not declare.

        `infer` stops at these tokens too.
        """
        found: dict[str, int] = {}
        for probe, which in ((A_REPLY, 0), (A_CALL, -1)):
            with suppress(BadRow, Refused):
                tail = self._tail(probe, 1)
                if not self._find(probe, 1, tail, _any_of(self._declared | found)):
                    tokens = _any_of(self._added).findall(tail)
                    if tokens and (tail.rstrip().endswith if which else tail.lstrip().startswith)(tokens[which]):
                        found[tokens[which]] = self._added[tokens[which]]
        return found

    @cached_property
    def texts(self) -> tuple[str, ...]:
        return (*self._declared, *self.of_template)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return _any_of(self.texts)

    def ending(self, conversation: Conversation, index: int) -> Ending:
        """Return how the reply ends. If neither it nor the next turn's opening has a stop token, EOS is added."""
        tail = self._tail(conversation, index)
        return self._find(conversation, index, tail, self.pattern) or Ending(tail.rstrip(), self._eos, tail)

    def _find(self, conversation: Conversation, index: int, tail: str, stops: re.Pattern[str]) -> Ending | None:
        if stop := stops.search(tail):
            return Ending(tail[: stop.start()], stop[0], tail)
        # GLM ends a reply with the token that opens the next turn.
        with suppress(BadRow):
            after = self._tail(conversation, index, _next_turn(conversation.messages[index]))
            if (stop := stops.search(after)) and after[: stop.start()].rstrip() == tail.rstrip():
                return Ending(after[: stop.start()], stop[0], tail)
        return None

    def _tail(self, conversation: Conversation, index: int, *more: Message) -> str:
        reply = conversation.messages[index]
        part = conversation._replace(messages=[*conversation.messages[: index + 1], *more])
        if found := self._renderer.around(part, index, with_marker(reply)):
            return found[1]
        if "tool_calls" in reply:
            raise BadRow(
                f"has a tool call in message {index + 1} that the chat template leaves out. "
                "Remove that, or pass a --chat_template that shows it"
            )
        raise untold(index)


def untold(index: int) -> BadRow:
    return BadRow(
        f"has a reply (message {index + 1}) that cannot be found in the rendered text. Check the chat template"
    )


def _next_turn(reply: Message) -> Message:
    if "tool_calls" not in reply:
        return {"role": "user", "content": "a"}
    call = reply["tool_calls"][0]
    return {"role": "tool", "content": "a"} | ({"tool_call_id": call["id"]} if "id" in call else {})


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
