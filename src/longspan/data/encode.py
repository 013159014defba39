"""From examples to token ids and labels."""

from datetime import datetime
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from longspan.data.chat import ChatTemplate
from longspan.data.layouts import Conversation, Example, Tokens
from longspan.data.row import BadRow, Row
from longspan.engine.stream import IGNORE
from longspan.errors import Refused
from longspan.options.schema import DataOptions


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        vocabulary: int,
        options: DataOptions,
        now: datetime | None = None,
    ) -> None:
        """A template from `options` is set on the tokenizer, so that checkpoints carry it."""
        self._tokenizer, self._vocabulary, self._options = tokenizer, vocabulary, options
        if tokenizer is not None:
            if options.chat_template:
                tokenizer.chat_template = _read_template(Path(options.chat_template))
            self._template = ChatTemplate(tokenizer, now or datetime.now())

    def encode(self, example: Example, place: str) -> Row:
        if isinstance(example, Tokens):
            ids, labels = example
        elif self._tokenizer is None:
            raise Refused(f"{place} is text, and the model has no tokenizer. Add its files, or give rows of input_ids.")
        elif isinstance(example, str):
            ids, labels = self._text(self._tokenizer, example)
        else:
            ids, labels = self._conversation(self._tokenizer, example)
        used = {*ids, *(label for label in labels if label != IGNORE)}
        for token in (min(used), max(used)):
            if not 0 <= token < self._vocabulary:
                raise BadRow(
                    f"has the token {token}, outside the model's 0 to {self._vocabulary - 1}. Use its own tokenizer"
                )
        return Row(np.array(ids, np.int32), np.array(labels, np.int32), place)

    def _text(self, tokenizer: PreTrainedTokenizerBase, text: str) -> Tokens:
        ids = tokenizer(text, verbose=False)["input_ids"]
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        return Tokens(ids, ids)

    def _conversation(self, tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> Tokens:
        messages, replies, tools = conversation
        if self._options.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._options.system}, *messages]
            replies = [index + 1 for index in replies]
        replies = {"default": replies, "last_round": replies[-1:], "all": []}[self._options.loss_scale]
        text, spans = self._template.render(Conversation(messages, replies, tools))
        # The template writes BOS itself.
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise Refused(
                "The model's tokenizer gives no offsets, which finding replies needs. Add its tokenizer.json."
            )
        ids, (starts, stops) = np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"]).T
        trained = np.full(len(ids), self._options.loss_scale == "all")
        for start, stop in spans:
            trained |= (stops > start) & (starts < stop)
        return Tokens(ids.tolist(), np.where(trained, ids, IGNORE).tolist())


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refused(f"Cannot read --chat_template {path}. Give the path of a Jinja file in UTF-8.") from error
