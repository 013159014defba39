"""Generates replies. The engine supplies the logits; transformers chooses each token and decides when to stop."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation import BaseStreamer

from longspan.batch.prefix_tree import common_length
from longspan.batch.visual import Visual, keys_of
from longspan.dataset.encode import Asked
from longspan.dataset.questions import Question
from longspan.dataset.visuals.vision import read_ahead
from longspan.engine.generation.sampling import Sampler, batches_of, sample_many, sample_one
from longspan.engine.vision.inputs import stock_inputs
from longspan.evaluation.loaded import Loaded
from longspan.evaluation.streaming import Stream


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
    visuals: tuple[Visual, ...] = (),
) -> Reply:
    """Generate the reply to the prompt `ids`, which must be at least one token under the length limit.

    `on_progress` gets the number of prompt tokens read so far. The next question is likely to share the first
    `document_end` tokens. `on_tokens` gets the finished reply's tokens.
    """
    decoder, most = loaded.decoder, _room(loaded, ids, sampling)
    stream = Stream(loaded.trained.blueprint.source.tokenizer, on_text)

    def loop(sampler: Sampler) -> list[int]:
        assert decoder
        found = sample_one(decoder, ids, sampler, stream.put, on_progress, document_end, visuals=visuals)
        stream.end()
        return found

    new = _generate(loaded, Asked(ids, visuals), sampling, most, loop, stream)
    on_tokens(new)
    started, first, *_ = stream.times
    return _described(
        loaded, ids, new, most, decoder.reused if decoder else 0, first - started, stream.times[-1] - first
    )


def replies(loaded: Loaded, asked: Sequence[Asked], sampling: Sampling) -> list[tuple[Reply, list[int]]]:
    """Return a reply to each prompt, with its tokens. The prompts of one of `batches` are generated together."""
    prompts, visuals = [each.ids for each in asked], [each.visuals for each in asked]
    longest, decoder = max(asked, key=lambda each: len(each.ids)), loaded.decoder
    if not decoder or len(prompts) == 1 or (most := _room(loaded, longest.ids, sampling)) < sampling.max_new_tokens:
        tokens: list[list[int]] = []
        each = [reply(loaded, x.ids, sampling, on_tokens=tokens.append, visuals=x.visuals) for x in asked]
        return list(zip(each, tokens, strict=True))
    found, times = list[list[int]](), [time.perf_counter()]

    def loop(sampler: Sampler) -> list[int]:
        def process(ids: Tensor, logits: Tensor) -> Tensor:
            times.append(time.perf_counter())
            return sampler.process(ids, logits)

        draws = torch.rand(len(prompts), most, dtype=torch.float64, device="cpu")
        found.extend(sample_many(decoder, prompts, sampler._replace(process=process), draws, visuals=visuals))
        return []

    _generate(loaded, longest, sampling, most, loop)
    waited, each_token = times[1] - times[0], (times[-1] - times[1]) / max(len(times) - 2, 1)
    reused = [decoder.reused, *(common_length(keys_of(*asked[0]), keys_of(*x)) for x in asked[1:])]
    return [
        (_described(loaded, prompt, new, most, shared, waited, each_token * (len(new) - 1)), new)
        for prompt, new, shared in zip(prompts, found, reused, strict=True)
    ]


def batches(loaded: Loaded, questions: Iterable[Question]) -> Iterator[list[Question]]:
    """Yield runs of consecutive questions that are about one document, and so can be answered as one batch."""
    batch, decoder = list[Question](), loaded.decoder
    for question in questions:
        prompts, visuals = zip(*(each.asked for each in (*batch, question)), strict=True)
        if batch and not (decoder and len(list(batches_of(prompts, decoder.steady_length, visuals=visuals))) == 1):
            yield batch
            batch = []
        batch.append(question)
    yield from filter(None, [batch])


def is_random(loaded: Loaded, sampling: Sampling) -> bool:
    return bool(_arguments(sampling, loaded.lm.generation_config)["do_sample"])


def _room(loaded: Loaded, ids: list[int], sampling: Sampling) -> int:
    return min(sampling.max_new_tokens, (loaded.trained.limit or len(ids) + sampling.max_new_tokens) - len(ids))


def _generate(
    loaded: Loaded,
    asked: Asked,
    sampling: Sampling,
    most: int,
    loop: Callable[[Sampler], list[int]],
    stream: BaseStreamer | None = None,
) -> list[int]:
    """Call `generate`, which builds the logits processors and stopping criteria. With the engine, `loop` uses them."""
    model, decoder, trained = loaded.lm, loaded.decoder, loaded.trained
    tokenizer, config = trained.blueprint.source.tokenizer, model.generation_config
    stops = [StopStringCriteria(tokenizer, config.stop_strings)] if config.stop_strings else []
    arguments = _arguments(sampling, config) | {"max_new_tokens": most, "max_length": None, "stop_strings": None}
    prompt = torch.tensor([asked.ids], device=trained.blueprint.placement.device)
    if decoder:
        arguments |= {"use_cache": False, "cache_implementation": None, "custom_generate": partial(_decode, loop)}
        read_ahead([[asked]], loaded.ranks.size, loaded.ranks.rank)
    else:
        arguments |= stock_inputs(model, prompt, [asked.visuals])
    with decoder.running() if decoder else nullcontext():
        whole = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            stopping_criteria=StoppingCriteriaList(stops),
            streamer=stream,
            **arguments,
        )
    return whole[0, len(asked.ids) :].tolist()


def _described(
    loaded: Loaded, ids: list[int], new: list[int], most: int, reused: int, waited: float, seconds: float
) -> Reply:
    """`waited` is the time to the first token, and `seconds` the time from there to the last."""
    is_ended = new[-1] in (loaded.lm.generation_config.eos_token_id or ())
    text, reason = (
        loaded.trained.encoder.decode(new[:-1] if is_ended else new),
        "stop" if is_ended or len(new) < most else "length",
    )
    return Reply(text, reason, len(ids), reused, len(new), waited, (len(new) - 1) / seconds if seconds else None)


def _arguments(sampling: Sampling, config: Any) -> dict[str, Any]:
    asked = {name: value for name, value in sampling._asdict().items() if value is not None}
    is_asked = bool(asked.keys() & {"temperature", "top_p", "top_k"})
    samples = sampling.temperature != 0 and (is_asked or bool(config.do_sample))
    unused = {} if samples else dict.fromkeys(("temperature", "top_p", "top_k"))
    padding = {"pad_token_id": (config.eos_token_id or [None])[0]} if config.pad_token_id is None else {}
    return asked | unused | padding | {"do_sample": samples, "num_beams": 1, "num_return_sequences": 1}


def _decode(
    loop: Callable[[Sampler], list[int]],
    _: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **__: Any,
) -> Tensor:
    """The decoding loop that `generate` calls in place of its own, with its logits processors and stopping criteria."""
    found = loop(Sampler(logits_processor, stopping_criteria, generation_config.do_sample))
    return torch.cat([input_ids, input_ids.new_tensor([found])], 1)
