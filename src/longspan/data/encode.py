"""From examples to token ids and labels."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from longspan.data.chat import PLAIN, CharRange, ChatTemplate
from longspan.data.oversize import FarOver, check_size
from longspan.data.reading.layouts import Example, Tokens
from longspan.data.reading.messages import Conversation, pair
from longspan.data.row import BadRow
from longspan.data.truncate import CUTTING, kept_tokens, pieces, runs
from longspan.errors import Refused
from longspan.files import user_path
from longspan.labels import IGNORE
from longspan.options.schema import DataOptions

Ids = NDArray[np.int32]


class Encoded(NamedTuple):
    rows: list[tuple[Ids, Ids]]  # ids and labels; several only if it was split
    length: int  # before any cut
    is_estimate: bool = False  # it is far over max_length and will be refused or deleted, so it was not tokenised


class _Whole(NamedTuple):
    ids: Ids
    labels: Ids
    stretches: Callable[[], list[range]]  # the tokens that may be cut
    is_boundary: Callable[[int], bool] = lambda _: True
    is_plain: bool = False


class Encoder:
    """Several threads may use it at once."""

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
                tokenizer.chat_template = _read_template(options.chat_template)
            self._template = ChatTemplate(tokenizer, now or datetime.now())
            tokenizer("a")  # the first call switches off its saved padding and truncation, which threads must not do

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise Refused(
                "The input is text, and the model has no tokenizer. Add its files, or give rows of input_ids."
            )
        return self._tokenizer

    def prompt(self, asked: Conversation | str | list[int]) -> list[int]:
        """The tokens that a reply follows, as in training. Plain text and tokens are continued as they are."""
        limit = self._options.max_length
        try:
            if isinstance(asked, Conversation):
                tokenizer = self.tokenizer
                text = self._template.prompt(self._template.adapted(self._with_system(asked)))
                ids = _tokenised(tokenizer, text, add_special_tokens=False, limit=limit)["input_ids"]
            else:
                ids = _plain(self.tokenizer, asked, limit)["input_ids"] if isinstance(asked, str) else asked
        except FarOver as far_over:
            raise BadRow(
                f"has about {far_over.estimate:,} tokens, far over the limit of {limit:,}. "
                "Shorten it, or raise the limit: --max_length, or --rope_scaling yarn with --max_model_len"
            ) from None
        if not ids:
            raise BadRow("has no tokens before its reply. Add a prompt")
        self._check(min(ids), max(ids))
        return ids

    def decode(self, ids: list[int]) -> str:
        """Without a tokenizer, the numbers."""
        ids = [token for token in ids if token != IGNORE]
        return (
            " ".join(map(str, ids))
            if self._tokenizer is None
            else self._tokenizer.decode(ids, skip_special_tokens=True)
        )

    def end_of_turn(self) -> int | None:
        """The special token that the template ends a reply with, which training teaches the model to write."""
        if self._tokenizer is None or not self._tokenizer.chat_template:
            return None
        try:
            text, [(start, stop)] = self._template.render(Conversation(pair("a", "b"), [1]), set())
        except (BadRow, Refused):
            return None
        ends = (
            token
            for token, x in self._tokenizer.added_tokens_decoder.items()
            if x.content.strip() and text[start:stop].endswith(x.content)
        )
        return next(ends, None)

    def identity(self) -> str:
        """Changes whenever the same example could give other rows."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        options, tokenizer = self._options, self._tokenizer
        facts: list[Any] = [self._vocabulary, options.system, options.loss_scale]
        if options.truncation_strategy not in ("error", "delete"):
            facts += [options.truncation_strategy, options.max_length]
        if tokenizer is not None:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            facts += [backend.to_str() if backend else sorted(tokenizer.get_vocab().items()), type(tokenizer).__name__]
            facts += [tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer("a").input_ids]
            facts += [self._template.source(tools) for tools in (None, [{"name": "any"}]) if tokenizer.chat_template]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()

    def encode(self, example: Example, notes: set[str]) -> Encoded:
        try:
            if isinstance(example, Tokens):
                whole = self._tokens(example)
            elif isinstance(example, str):
                whole = self._text(self.tokenizer, example)
            else:
                whole = self._conversation(self.tokenizer, example, notes)
        except FarOver as far_over:
            return Encoded([], far_over.estimate, is_estimate=True)
        (ids, labels, *_), limit, strategy = whole, self._options.max_length, self._options.truncation_strategy
        self._check(int(ids.min()), int(ids.max()))
        if not limit or len(ids) <= limit or strategy in ("error", "delete"):
            return Encoded([(ids, labels)], len(ids))
        if strategy in CUTTING:
            kept = kept_tokens(len(ids), limit, strategy, whole.stretches(), whole.is_boundary)
            return Encoded([(ids[kept], labels[kept])], len(ids))
        if not whole.is_plain:
            raise BadRow(
                f"has {len(ids)} tokens, and only plain text can be split. "
                f"Set --max_length {len(ids)}, or use --truncation_strategy middle"
            )
        return Encoded([(ids[piece], labels[piece]) for piece in pieces(len(ids), limit)], len(ids))

    @property
    def _longest_used(self) -> int | None:
        """A longer row is refused or deleted, so its tokens are not needed."""
        return self._options.max_length if self._options.truncation_strategy in ("error", "delete") else None

    def _check(self, *tokens: int) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise BadRow(
                    f"has the token {token}, outside the model's 0 to {self._vocabulary - 1}. Use its own tokenizer"
                )

    def _tokens(self, given: Tokens) -> _Whole:
        used = {*given.ids, *(label for label in given.labels if label != IGNORE)}
        self._check(min(used), max(used))
        ids, labels = np.array(given.ids, np.int32), np.array(given.labels, np.int32)
        is_plain = bool((labels[1:] != IGNORE).all())

        def stretches() -> list[range]:
            added = list(self._tokenizer.added_tokens_decoder) if self._tokenizer else []
            return runs(((labels == IGNORE) | is_plain) & ~np.isin(ids, added))

        return _Whole(ids, labels, stretches, is_plain=is_plain)

    def _text(self, tokenizer: PreTrainedTokenizerBase, text: str) -> _Whole:
        encoded = _plain(tokenizer, text, self._longest_used)
        found, own = encoded["input_ids"], encoded.encodings and encoded.encodings[0]
        if not found:
            raise BadRow("has text that gives no tokens. Remove the row")
        count = len(found)
        if tokenizer.eos_token_id is not None and found[-1] != tokenizer.eos_token_id:
            found.append(tokenizer.eos_token_id)
        ids = np.array(found, np.int32)

        def stretches() -> list[range]:
            return (
                runs((np.array(own.special_tokens_mask) == 0) & (ids[:count] != tokenizer.bos_token_id))
                if own
                else [range(1, count)]
            )

        return _Whole(ids, ids, stretches, _boundaries(own) if own else lambda _: True, is_plain=True)

    def _conversation(self, tokenizer: PreTrainedTokenizerBase, conversation: Conversation, notes: set[str]) -> _Whole:
        replies = (conversation := self._with_system(conversation)).replies
        replies = {"default": replies, "last_round": replies[-1:], "all": []}[self._options.loss_scale]
        conversation = self._template.adapted(conversation._replace(replies=replies))
        text, spans = self._template.render(conversation, notes)
        # The template writes BOS itself.
        encoded = _tokenised(tokenizer, text, add_special_tokens=False, limit=self._longest_used)
        if not encoded.encodings:
            raise Refused(
                "The model's tokenizer gives no offsets, which finding replies needs. Add its tokenizer.json."
            )
        ids, own = np.array(encoded["input_ids"], np.int32), encoded.encodings[0]
        labels = ids.copy() if self._options.loss_scale == "all" else np.full_like(ids, IGNORE)
        for span in spans:
            tokens = _touching(own, span)
            labels[tokens.start : tokens.stop] = ids[tokens.start : tokens.stop]
        return _Whole(ids, labels, lambda: self._prompts(conversation, text, own), _boundaries(own))

    def _with_system(self, conversation: Conversation) -> Conversation:
        if not self._options.system or conversation.messages[0]["role"] == "system":
            return conversation
        messages = [{"role": "system", "content": self._options.system}, *conversation.messages]
        return conversation._replace(messages=messages, replies=[index + 1 for index in conversation.replies])

    def _prompts(self, conversation: Conversation, text: str, encoding: Any) -> list[range]:
        """The tokens that lie wholly in a prompt's own text, and are not its question."""
        last = max((x for x, message in enumerate(conversation.messages) if message["role"] != "assistant"), default=0)
        found = []
        for index, (start, stop) in self._template.find_contents(conversation, text).items():
            head, tail = conversation.question if index == last else (0, 0)
            content = text[start:stop]
            if head:
                start += head + len(content) - len(content.lstrip())
            if tail:
                stop -= tail + len(content) - len(content.rstrip())
            found.append(range(_touching(encoding, (0, start)).stop, _touching(encoding, (stop, len(text))).start))
        return found


def _plain(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None = None) -> Any:
    """Text that a chat template has already rendered brings its own BOS."""
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return _tokenised(tokenizer, text, add_special_tokens=not has_start, limit=limit)


def _tokenised(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool, limit: int | None = None
) -> Any:
    check_size(tokenizer, text, limit)
    return tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)


def _touching(encoding: Any, span: CharRange) -> range:
    """The tokens with a character in `span`. By bisection: a long row's offsets would take gigabytes as a list."""
    tokens = range(len(encoding))
    first = bisect_right(tokens, span[0], key=lambda token: encoding.token_to_chars(token)[1])
    return range(first, bisect_left(tokens, span[1], key=lambda token: encoding.token_to_chars(token)[0]))


def _boundaries(encoding: Any) -> Callable[[int], bool]:
    def is_boundary(token: int) -> bool:
        previous, present = encoding.token_to_chars(token - 1), encoding.token_to_chars(token)
        return not previous or not present or previous[1] <= present[0]

    return is_boundary


def _read_template(name: str) -> str:
    if name == "plain":
        return PLAIN
    try:
        return user_path(name).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refused(f"Cannot read --chat_template {name}. Give the path of a Jinja file in UTF-8.") from error
