"""`longspan.load`: a model that stays on its device, and answers one question after another."""

import gc
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from longspan.batch.row import BadRow
from longspan.dataset.encode import Asked
from longspan.dataset.formats.read import Document, read_documents
from longspan.dataset.given import with_rows_saved
from longspan.dataset.visuals.media import media_in
from longspan.evaluation import loaded
from longspan.evaluation.loaded import Loaded, session
from longspan.evaluation.prompt import Prompt, make_prompt
from longspan.evaluation.reply import Reply, Sampling, replies, reply
from longspan.evaluation.trained import Trained, find_trained
from longspan.launch.machines import RankInfo, read_rank_info
from longspan.launch.world import World
from longspan.options.commands import InferOptions
from longspan.options.resolve import check_command_values
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.terminal import Terminal

_NEW_TOKENS = 1024
_OF_ONE_CALL = ("prompt", "file", "result_path", "val_dataset", "num_return_sequences")

StrPath = str | os.PathLike[str]


def load(model: StrPath | None = None, adapters: StrPath | None = None, **given: Any) -> "LoadedModel":
    """Load a model, to ask it questions. Takes the flags of `longspan infer` as keywords.

    Sampling flags, such as `temperature`, become the defaults of `ask`.
    """
    for name in (x for x in _OF_ONE_CALL if given.get(x) is not None):
        raise Refused(
            f"`load` only loads the model, so it takes no {name}. Call `ask` on its result, or use `longspan.infer`."
        )
    given = with_rows_saved({"model": model, "adapters": adapters} | given)
    with Terminal(stderr=True).showing_notices():
        own, asked = check_command_values(given, InferOptions)
        if asked.sequence_parallel_size > 1 or (read_rank_info() or RankInfo()).ranks > 1:
            raise Refused(
                "`load` runs in one process, on one device. Call it without sequence_parallel_size and without "
                "torchrun. To share a document among N devices, use `longspan infer --sequence_parallel_size N`, "
                "as a chat or with --val_dataset."
            )
        trained = find_trained("infer", own.adapters, asked)
        return LoadedModel(trained, World(), sampling_of(own))


def sampling_of(options: InferOptions) -> Sampling:
    most = options.max_new_tokens or _NEW_TOKENS
    return Sampling(most, options.temperature, options.top_p, options.top_k, options.repetition_penalty)


class LoadedModel:
    """A loaded model that keeps its KV cache, so a second question about a document does not read it again.

    If several threads ask at once, they take turns.
    """

    def __init__(self, trained: Trained, world: World, sampling: Sampling) -> None:
        self.trained, self.sampling = trained, sampling
        self._lock, self._is_answering, self._turns = threading.RLock(), False, 0
        with session(trained):
            self._loaded: Loaded | None = loaded.load(trained, world)

    def __enter__(self) -> "LoadedModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The checkpoint's folder, or the model's name if no checkpoint is in use."""
        return self.trained.name

    @property
    def limit(self) -> int | None:
        """The most tokens in a prompt and its reply together."""
        return self.trained.limit

    def ask(
        self,
        question: str,
        *,
        document: str | None = None,
        file: StrPath | Sequence[StrPath] | None = None,
        history: Iterable[tuple[str, str]] = (),
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        on_text: Callable[[str], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Reply:
        """Reply to `question`. `history` holds the earlier (question, reply) pairs.

        The `document`, or what `file` holds, is put before the first question. `file` may be a list or a folder.
        `on_text` gets each new token's text, which is empty if the token ends inside a character.
        `on_progress` gets the number of prompt tokens read so far, and their total. An exception in either callback
        cancels the reply; the tokens read until then stay in the KV cache.
        """
        pairs = _checked_turns(question, history)
        if not isinstance(document, str | None):
            raise Refused(f"document is a {type(document).__name__}. Give its text, or its path as file.")
        if document is not None and file is not None:
            raise Refused("document and file both give the document. Keep one.")
        values = max_new_tokens, temperature, top_p, top_k, repetition_penalty
        asked = dict(zip(Sampling._fields, values, strict=True))
        own, _ = check_command_values(asked | {"file": file}, InferOptions)
        sampling = self.sampling._replace(**own.model_dump(include=set(asked), exclude_none=True))
        about = self._read(own.file) if own.file else Document(document or "")
        with self._turn():  # the tokenizer is not thread-safe either
            prompt = make_prompt(self.trained, question, about, pairs)
        return self.answer(prompt, sampling, on_text, on_progress)

    def pages(self, file: StrPath | Sequence[StrPath], most: int = 8) -> list[dict[str, str]]:
        """Return the `name` and a `thumbnail` (a JPEG in base64) of the first images that `file` shows the model."""
        about = self._read(check_command_values({"file": file}, InferOptions)[0].file or [])
        try:
            return list(map(self.trained.encoder.vision.preview, media_in(about.text, about.media)[:most]))
        except BadRow as error:
            raise Refused(f"An image {error}.") from None

    def _read(self, names: Sequence[str]) -> Document:
        with paths_checked():
            return read_documents(names, self.trained.blueprint.options)

    def answer(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        on_text: Callable[[str], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Reply:
        """Like `ask`, but for a prompt that is already tokenised."""
        total, reported = len(prompt.ids), -1

        def report(done: int) -> None:
            nonlocal reported
            if on_progress and done > reported:
                reported = done
                on_progress(done, total)

        def write(text: str) -> None:
            report(total)  # the stock engine reports no progress before its first token
            if on_text:
                on_text(text)

        with self._replying() as model:
            report(0)
            return reply(
                model, prompt.ids, sampling or self.sampling, write, report, prompt.document_end, visuals=prompt.visuals
            )

    def answer_together(self, prompts: list[Asked]) -> list[Reply]:
        """Reply to several tokenised prompts as one batch, with one copy of the KV cache of what they share."""
        with self._replying() as model:
            return [found for found, _ in replies(model, prompts, self.sampling)]

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            raise Refused("The model is closed. Call `longspan.load` again.")
        return self._loaded

    @contextmanager
    def _replying(self) -> Iterator[Loaded]:
        with self._turn(), session(self.trained, self._turns):
            self._turns += 1
            yield self.loaded

    def close(self) -> None:
        """Free the weights and the KV cache. If another thread is generating a reply, wait for it first."""
        with self._turn():
            if self._loaded is None:
                return
            _free(self._loaded)
            self._loaded = None
            gc.collect()
            if self.trained.blueprint.placement.device.type == "cuda":
                torch.cuda.empty_cache()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._is_answering:
                raise Refused(
                    "The model is in the middle of a reply, so a callback cannot use it. "
                    "To cancel the reply, raise an exception in the callback."
                )
            try:
                self._is_answering = True
                yield
            finally:
                self._is_answering = False


def _checked_turns(question: object, history: Iterable[Any]) -> list[tuple[str, str]]:
    if not (isinstance(question, str) and question.strip()):
        raise Refused("The question is empty or is not text. Give it as a str.")
    pairs = list(history)
    for number, pair in enumerate(pairs, 1):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(x, str) for x in pair)):
            raise Refused(f"Entry {number} of history is not a pair of texts. Give (question, reply.response) pairs.")
    return pairs


def _free(model: Loaded) -> None:
    """Empty the model's tensors in place.

    Dropping the model is not enough: a notebook keeps the traceback of a cancelled reply, which still refers to it.
    """
    if model.decoder:
        model.decoder.forget()
    for tensor in (*model.model.parameters(), *model.model.buffers()):
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
