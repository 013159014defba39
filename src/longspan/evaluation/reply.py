"""Generates one reply. The engine supplies the logits; transformers chooses each token and decides when to stop."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria, TextStreamer
from transformers.generation import BaseStreamer

from longspan.engine.generation.sampling import Sampler, sample_one
from longspan.evaluation.loaded import Loaded


class Sampling(NamedTuple):
    """The sampling settings. A setting that is None is taken from the model's generation_config.json."""

    max_new_tokens: int
    temperature: float | None = 0
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None


class Reply(NamedTuple):
    response: str
    finish_reason: str  # "stop" if the model ended the reply, or "length" if a token limit cut it
    prompt_tokens: int
    reused_tokens: int  # prompt tokens that were already in the KV cache
    response_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # the generation speed after the first token


def reply(
    loaded: Loaded,
    ids: list[int],
    sampling: Sampling,
    on_text: Callable[[str], None] = lambda _: None,
    on_progress: Callable[[int], None] = lambda _: None,
    document_end: int = 0,
    on_tokens: Callable[[list[int]], None] = lambda _: None,
) -> Reply:
    """Generate the reply to the prompt `ids`, which must be at least one token under the length limit.

    `on_progress` gets the number of prompt tokens read so far. The next question is likely to share the first
    `document_end` tokens. `on_tokens` gets the finished reply's tokens.
    """
    model, decoder, trained = loaded.lm, loaded.decoder, loaded.trained
    tokenizer, config = trained.blueprint.source.tokenizer, model.generation_config
    most = min(sampling.max_new_tokens, (trained.limit or len(ids) + sampling.max_new_tokens) - len(ids))
    stream = _Stream(tokenizer, on_text)
    stops = [StopStringCriteria(tokenizer, config.stop_strings)] if config.stop_strings else []
    arguments = _arguments(sampling, config) | {"max_new_tokens": most, "max_length": None, "stop_strings": None}
    if decoder:
        loop = partial(
            _decode, partial(sample_one, decoder, ids, on_progress=on_progress, document_end=document_end), stream
        )
        arguments |= {"use_cache": False, "cache_implementation": None, "custom_generate": loop}
    prompt = torch.tensor([ids], device=trained.blueprint.placement.device)
    with decoder.running() if decoder else nullcontext():
        whole = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            stopping_criteria=StoppingCriteriaList(stops),
            streamer=stream,
            **arguments,
        )
    new, (started, first, *_), last = whole[0, len(ids) :].tolist(), stream.times, stream.times[-1]
    on_tokens(new)
    is_ended = new[-1] in (config.eos_token_id or ())
    return Reply(
        trained.encoder.decode(new[:-1] if is_ended else new),
        "stop" if is_ended or len(new) < most else "length",
        len(ids),
        decoder.reused if decoder else 0,
        len(new),
        first - started,
        (len(new) - 1) / (last - first) if last > first else None,
    )


def _arguments(sampling: Sampling, config: Any) -> dict[str, Any]:
    asked = {name: value for name, value in sampling._asdict().items() if value is not None}
    is_asked = bool(asked.keys() & {"temperature", "top_p", "top_k"})
    samples = sampling.temperature != 0 and (is_asked or bool(config.do_sample))
    unused = {} if samples else dict.fromkeys(("temperature", "top_p", "top_k"))
    padding = {"pad_token_id": (config.eos_token_id or [None])[0]} if config.pad_token_id is None else {}
    return asked | unused | padding | {"do_sample": samples, "num_beams": 1, "num_return_sequences": 1}


def _decode(
    sample: Callable[..., list[int]],
    stream: BaseStreamer,
    _: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **__: Any,
) -> Tensor:
    """The decoding loop that `generate` calls in place of its own, with its logits processors and stopping criteria."""
    found = sample(Sampler(logits_processor, stopping_criteria, generation_config.do_sample), on_token=stream.put)
    stream.end()
    return torch.cat([input_ids, input_ids.new_tensor([found])], 1)


class _Stream(TextStreamer):
    """Passes the reply's text to `on_text`, and records the time at which the prompt and each new token arrive."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.tokenizer is not None:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
