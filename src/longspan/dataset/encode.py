"""Turns examples into token ids and labels."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from longspan.batch.row import IGNORE, BadRow
from longspan.batch.visual import Visual
from longspan.dataset import code_rows
from longspan.dataset.fit import Encoded, Whole, fitted, kept_of
from longspan.dataset.oversize import FarOver
from longspan.dataset.reading.layouts import Example, Tokens
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.sources.code_base import CodeBase
from longspan.dataset.templates.chat import ChatTemplate, Rendered
from longspan.dataset.templates.thinking import TAGS
from longspan.dataset.templates.trained import trained_in
from longspan.dataset.tokens import DocumentTokens, TextTokens, boundaries_in, tokenised
from longspan.dataset.truncate import prompt_ranges, runs
from longspan.dataset.visuals.placing import Placed
from longspan.dataset.visuals.vision import Vision
from longspan.options.data import DataOptions
from longspan.options.prompting import PLAIN, Prompting, Template, stored_view, with_images
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify

_OPENING = 200  # the first user message is found in the rendered text by this many of its first characters


class Asked(NamedTuple):
    """A tokenised prompt."""

    ids: list[int]
    visuals: tuple[Visual, ...] = ()


class Encoder:
    """Applies the chat template and the tokenizer to examples. Several threads may use one encoder at once."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        vocabulary: int,
        options: DataOptions,
        now: datetime | None = None,
        stop_tokens: Sequence[int] = (),
        trains: bool = True,
        vision: Vision | None = None,
    ) -> None:
        """`stop_tokens` come from the model's generation_config.json. `trains` is false for inference."""
        self._tokenizer, self._vocabulary, self._options = tokenizer, vocabulary, options
        self._now, self._stop_tokens = now or datetime.now(), stop_tokens
        self._vision = vision
        self.way_to_fit: Callable[[int], str] = lambda _: "Shorten it"  # the remedy for a prompt of so many tokens
        self.prompting = Prompting(None)
        if tokenizer is not None:
            before = Prompting.of(tokenizer)
            self.prompting = before.under(options)._replace(continues_text=before.continues_text and not trains)
            # A tokenizer's first call switches off its saved padding and truncation settings. That is not thread-safe,
            # so it is done here.
            tokenizer("a")

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise Refused(
                "The input is text, and the model has no tokenizer. Add its files, or give rows of input_ids."
            )
        return self._tokenizer

    @property
    def vision(self) -> Vision:
        assert self._vision
        return self._vision

    @property
    def image_size(self) -> dict[str, int] | None:
        """The `size` that a tuned model's image processor must have, or None if the base model's will do."""
        return self.vision.size() if stored_view(self._tokenizer) else None

    @cached_property
    def template_with_images(self) -> Template:
        """The chat template, joined with the processor's if only that one shows images, as with Qwen2.5-VL."""
        own, is_chosen = self.prompting.template, self._options.chat_template or not self._options.use_chat_template
        if is_chosen or isinstance(own, dict) or (own and self._template.frame("image")):
            return own
        return with_images(own, theirs) if isinstance(theirs := self.vision.processor.chat_template, str) else own

    @cached_property
    def _template(self) -> ChatTemplate:
        return self._chat_template(self.prompting.template or (PLAIN if self.prompting.continues_text else None))

    @cached_property
    def _image_template(self) -> ChatTemplate:
        return self._chat_template(self.template_with_images)

    def _chat_template(self, template: Template) -> ChatTemplate:
        variables = {} if (thinks := self.prompting.enable_thinking) is None else {"enable_thinking": thinks}
        return ChatTemplate(self.tokenizer, self._now, self._stop_tokens, variables, template, self._vision)

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        if not conversation.media:
            return self._template
        self.vision.expansions(list(conversation.media.values()))  # refuses a bad file before any template runs
        return self._image_template

    @cached_property
    def documents(self) -> DocumentTokens:
        return DocumentTokens(self.tokenizer)

    @cached_property
    def _start_token(self) -> str:
        """The BOS token's text, if the model expects one that its tokenizer does not add, as Gemma 4 does."""
        tokenizer = self.tokenizer
        if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] or tokenizer.bos_token == tokenizer.eos_token:
            return ""
        with suppress(Refused):
            return ChatTemplate(tokenizer, self._now, template=Prompting.of(tokenizer).template or PLAIN).start_token
        return ""

    @property
    def continues_text(self) -> bool:
        """Whether a single prompt goes to the model as plain text to continue, and not as a chat message."""
        options = self._options
        is_pretrained = self.prompting.continues_text and "use_chat_template" not in options.model_fields_set
        return is_pretrained or not (self.prompting.template and options.use_chat_template)

    @property
    def may_reason(self) -> bool:
        """Whether the chat template knows think blocks, and the run has not switched them off."""
        template = str(self.prompting.template)
        return self.prompting.enable_thinking is not False and any(tags.closing in template for tags in TAGS)

    def written(self, conversation: Conversation, index: int) -> list[int]:
        """Return the tokens that training teaches for the reply at `index`, with its reasoning and tool calls."""
        part = conversation._replace(messages=conversation.messages[: index + 1], replies=[index], marks={}, masks={})
        template = self._template_for(part)
        with collected():  # the template's notices are about training, so they are dropped
            whole = self._as_given(part) or template.whole(template.adapted(self._with_system(part)))
        ((start, stop),) = whole.replies.values()
        return tokenised(self.tokenizer, whole.text[start:stop], add_special_tokens=False)["input_ids"]

    def prompt(self, asked: Conversation | str | list[int]) -> list[int]:
        """Like `asked`, for a prompt that has only text."""
        return self.asked(asked).ids

    def asked(self, asked: Conversation | str | list[int]) -> Asked:
        """Return the tokens from which the model generates a reply, and their images.

        A conversation goes through the chat template, as in training. Plain text and token ids get no template.
        """
        limit, visuals = self._options.max_length, tuple[Visual, ...]()
        try:
            if isinstance(asked, Conversation):
                documents, template = self.documents, self._template_for(asked)
                with collected():  # the template's notices are about training, so they are dropped
                    given = self._as_given(asked)
                    text = given.text if given else template.prompt(template.adapted(self._with_system(asked)))
                if shown := asked.shown():
                    placed = Placed(self.vision, shown, tokens := TextTokens(documents, text, limit))
                    ids, visuals = placed.repeated(tokens.ids).tolist(), placed.visuals
                elif asked.document:
                    ids = TextTokens(documents, text, limit, document=asked.document).ids.tolist()
                else:
                    ids = tokenised(self.tokenizer, text, add_special_tokens=False, limit=limit)["input_ids"]
            else:
                ids = self._plain(asked, limit)["input_ids"] if isinstance(asked, str) else asked
        except FarOver as far_over:
            raise BadRow(
                f"has about {far_over.estimate:,} tokens, far over the limit of {limit:,}. "
                f"{self.way_to_fit(far_over.estimate * 5 // 4)}"
            ) from None
        if not ids:
            raise BadRow("has no tokens before its reply. Add a prompt")
        self._check(min(ids), max(ids))
        return Asked(ids, visuals)

    def decode(self, ids: list[int]) -> str:
        """Return the text of the tokens, or their ids as text if the model has no tokenizer."""
        ids = [token for token in ids if token != IGNORE]
        return (
            " ".join(map(str, ids))
            if self._tokenizer is None
            else self._tokenizer.decode(ids, skip_special_tokens=True)
        )

    def stop_tokens(self) -> list[int]:
        """Return the tokens with which the chat template ends replies, but which the model does not declare."""
        return [] if self._tokenizer is None else list(self._template.stops.of_template.values())

    def identity(self) -> str:
        """Return a hash of all settings of this encoder that affect the rows. It is part of the token cache's key."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        options, tokenizer = self._options, self._tokenizer
        facts: list[Any] = [self._vocabulary, self.prompting.system, options.loss_scale, options.split_turns]
        facts += [list(self._stop_tokens), self.prompting.enable_thinking, options.use_chat_template]
        facts += [options.ignore_unused_text]
        if options.truncation_strategy not in ("error", "delete"):
            facts += [options.truncation_strategy, options.max_length]
        if tokenizer is not None:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            facts += [backend.to_str() if backend else sorted(tokenizer.get_vocab().items()), type(tokenizer).__name__]
            facts += [tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer("a").input_ids]
            facts += [self._start_token]
            facts += [self._template.source(tools) for tools in (None, [{"name": "any"}]) if self.prompting.template]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()

    def encode_each(self, example: Example, weight: float = 1.0) -> Iterator[Encoded]:
        """Encode an example. A conversation gives several results if some of its replies need a row of their own.

        `weight` multiplies the loss of all the example's labels.
        """
        if isinstance(example, Conversation) and not self._options.use_chat_template and len(example.messages) == 1:
            example = example.messages[0]["content"]  # how ms-swift writes plain text
        if isinstance(example, CodeBase):
            if self._options.truncation_strategy == "split" and self._options.max_length:
                yield self._code_pieces(example, self._options.max_length)
                return
            example = code_rows.whole_text(example, code_rows.form_of(self.tokenizer))
        parts: Iterable[Tokens | str | Rendered]
        parts = self._rendered(example) if isinstance(example, Conversation) else [example]
        for part in parts:
            try:
                if isinstance(part, Tokens):
                    whole = self._tokens(part)
                elif isinstance(part, str):
                    whole = self._text(self.tokenizer, part)
                else:
                    whole = self._conversation(part)
            except FarOver as far_over:
                yield Encoded([], far_over.estimate, is_estimate=True)
            else:
                if weight != 1:
                    own = np.ones(len(whole.ids), np.float32) if whole.weights is None else whole.weights
                    whole = whole._replace(weights=own * np.float32(weight))
                yield self.within_limit(whole)

    def one_row(self, example: Tokens | Conversation) -> Whole:
        """Encode an example as a single untruncated row that holds all its replies.

        Raises `FarOver` if the text is so far over `max_length` that it was not tokenised.
        """
        if isinstance(example, Tokens):
            return self._tokens(example)
        rendered, *others = self._rendered(example)
        if others:
            raise BadRow(
                "has several replies to compare, and the chat template rewrites the earlier ones once more messages "
                "follow. End the conversation at the first of them, or add --loss_scale last_round"
            )
        whole = self._conversation(rendered)
        self._check(int(whole.ids.min()), int(whole.ids.max()))
        return whole

    def bare_text(self, text: str) -> Whole:
        """Like `one_row`, for text as the tokenizer alone encodes it: no end token is added, and it is never split."""
        ids = self._text_of_row(text)["input_ids"]
        return self._tokens(Tokens(ids, ids))._replace(is_plain=False)

    def within_limit(self, whole: Whole) -> Encoded:
        self._check(int(whole.ids.min()), int(whole.ids.max()))
        return fitted(whole, self._options, self._tokenizer.bos_token_id if self._tokenizer else None)

    def kept_of(self, whole: Whole) -> NDArray[np.bool_] | slice:
        return kept_of(whole, self._options)

    @property
    def _longest_used(self) -> int | None:
        """The length above which a row is refused or deleted, and so need not be tokenised. None if rows are cut."""
        return self._options.max_length if self._options.truncation_strategy in ("error", "delete") else None

    def _check(self, *tokens: int) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise BadRow(
                    f"has the token {token}, outside the model's 0 to {self._vocabulary - 1}. Use its own tokenizer"
                )

    def _tokens(self, given: Tokens) -> Whole:
        used = {*given.ids, *(label for label in given.labels if label != IGNORE)}
        self._check(min(used), max(used))
        ids, labels = np.array(given.ids, np.int32), np.array(given.labels, np.int32)
        is_plain = bool((labels[1:] != IGNORE).all())

        def stretches() -> list[range]:
            added = list(self._tokenizer.added_tokens_decoder) if self._tokenizer else []
            return runs(((labels == IGNORE) | is_plain) & ~np.isin(ids, added))

        weights = None if given.weights is None else np.array(given.weights, np.float32)
        return Whole(ids, labels, stretches, is_plain=is_plain, weights=weights)

    def _plain(self, text: str, limit: int | None = None) -> Any:
        """Tokenise plain text, after one BOS if the model has one. Text from a chat template often starts with it."""
        tokenizer = self.tokenizer
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        text = text if has_start else self._start_token + text
        return tokenised(tokenizer, text, add_special_tokens=not has_start, limit=limit)

    def _text_of_row(self, text: str) -> Any:
        if not (encoded := self._plain(text, self._longest_used))["input_ids"]:
            raise BadRow("has text that gives no tokens. Remove the row")
        return encoded

    def _code_pieces(self, code: CodeBase, limit: int) -> Encoded:
        """Only the last piece ends with the end-of-text token, as the repository does."""
        form = code_rows.form_of(self.tokenizer)
        texts = list(code_rows.pieces(code, form, limit - 1, lambda text: len(self._plain(text)["input_ids"])))
        rows = [np.array(self._plain(text)["input_ids"], np.int32) for text in texts[:-1]]
        rows.append(self._text(self.tokenizer, texts[-1]).ids)
        self._check(max(int(ids.max()) for ids in rows))
        return Encoded([(ids, ids) for ids in rows], sum(map(len, rows)))

    def _text(self, tokenizer: PreTrainedTokenizerBase, text: str) -> Whole:
        encoded = self._text_of_row(text)
        found, own = encoded["input_ids"], encoded.encodings and encoded.encodings[0]
        count = len(found)
        has_stop = found[-1] == tokenizer.eos_token_id or text.rstrip().endswith(self._template.stops.texts)
        if tokenizer.eos_token_id is not None and not has_stop:
            found.append(tokenizer.eos_token_id)
        ids = np.array(found, np.int32)

        def stretches() -> list[range]:
            return (
                runs((np.array(own.special_tokens_mask) == 0) & (ids[:count] != tokenizer.bos_token_id))
                if own
                else [range(1, count)]
            )

        return Whole(ids, ids, stretches, boundaries_in(own) if own else lambda _: True, is_plain=True)

    def _rendered(self, conversation: Conversation) -> Iterable[Rendered]:
        options, template = self._options, self._template_for(conversation)
        if given := self._as_given(conversation):
            return [given]
        conversation = template.adapted(self._with_system(conversation))
        if not options.ignore_unused_text:
            template.check_other_keys(conversation)
        if options.enable_thinking is not None and "thinking" not in template.source(conversation.tools):
            notify("--enable_thinking has no effect, because the chat template does not read it.")
        if options.loss_scale.startswith("all"):
            return [template.whole(conversation)]
        if options.loss_scale.startswith("last_round"):
            conversation = conversation._replace(replies=conversation.replies[-1:])
        return template.rows(conversation, options.split_turns)

    def _as_given(self, conversation: Conversation) -> Rendered | None:
        given = self._template.as_given(conversation, is_plain=self.prompting.template in (None, PLAIN))
        if given and self.prompting.system and self.prompting.system not in given.text:
            raise BadRow(
                "has a prompt that is already in a chat template, so it cannot get a system prompt. Add --system ''"
            )
        return given

    def _conversation(self, rendered: Rendered) -> Whole:
        template = self._template_for(rendered.conversation)
        trained = trained_in(rendered, template, self._options.loss_scale)
        # Force a token boundary where each reply starts, as in generation. A reply whose beginning is masked is exempt,
        # because the model does not learn to generate from there.
        starts = {start for start, _ in rendered.replies.values()} - {start for start, _ in trained.masked}
        tokens = TextTokens(
            self.documents, rendered.text, self._longest_used, sorted(starts), rendered.conversation.document
        )
        labels = np.full_like(tokens.ids, IGNORE)
        for span in map(tokens.touching, trained.ranges):
            labels[span] = tokens.ids[span]
        for span in map(tokens.within, trained.masked):
            labels[span] = IGNORE
        weights = np.ones(len(labels), np.float32) if trained.weights else None
        for characters, weight in trained.weights:
            assert weights is not None
            weights[tokens.touching(characters)] = weight
        first = next((x["content"].strip() for x in rendered.conversation.messages if x["role"] == "user"), "")
        preamble = tokens.touching((0, max(0, rendered.text.find(first[:_OPENING])))).stop
        stretches = partial(prompt_ranges, template, rendered, tokens)
        whole = Whole(tokens.ids, labels, stretches, tokens.is_boundary, weights=weights, preamble=preamble)
        return self._with_visuals(whole, rendered, tokens) if rendered.conversation.shown() else whole

    def _with_visuals(self, whole: Whole, rendered: Rendered, tokens: TextTokens) -> Whole:
        placed = Placed(self.vision, rendered.conversation.shown(), tokens)
        is_boundary, labels = (
            placed.boundaries(rendered.text, self._image_template.frame),
            placed.repeated(whole.labels),
        )
        for visual in placed.visuals:  # a prompt may be trained on, but no model predicts an image's tokens
            labels[visual.tokens.start : visual.tokens.stop] = IGNORE
        return Whole(
            placed.repeated(whole.ids),
            labels,
            lambda: placed.stretches(whole.stretches(), is_boundary),
            is_boundary,
            weights=None if whole.weights is None else placed.repeated(whole.weights),
            preamble=whole.preamble or placed.visuals[0].tokens.start,
            visuals=placed.visuals,
        )

    def _with_system(self, conversation: Conversation) -> Conversation:
        if not self.prompting.system or conversation.messages[0]["role"] == "system":
            return conversation
        return conversation.after({"role": "system", "content": self.prompting.system})
