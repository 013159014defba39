"""Draws replies from a `Decoder`: one reply at a time, or many as one batch on one copy of what their prompts share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longspan.batch.prefix_tree import common_length
from longspan.batch.visual import Visual, keys_of
from longspan.engine.generation.decoder import Decoder

_LONGEST_TAIL = 64  # prompts form a batch if each has at most this many tokens after what they share
MOST_FORKS = 16  # each fork has its own recurrent state, which is about 50 MiB for a 9B model

Prompt = list[int]
Report = Callable[[int], None]


class Sampler(NamedTuple):
    """How tokens are chosen. The two functions are transformers' own, and take all ids so far and the logits."""

    process: Callable[[Tensor, Tensor], Tensor]  # a LogitsProcessorList
    stops: Callable[[Tensor, Tensor], Tensor]  # a StoppingCriteriaList
    is_random: bool  # False takes the most likely token


def sample_one(
    decoder: Decoder,
    prompt: Prompt,
    sampler: Sampler,
    on_token: Callable[[Tensor], None] = lambda _: None,
    on_progress: Report = lambda _: None,
    document_end: int = 0,
    draws: Tensor | None = None,
    visuals: Sequence[Visual] = (),
) -> list[int]:
    """Return a reply, which stays in the cache for a chat's next turn. See `Decoder.read` and `sample_many`."""
    logits = decoder.read(prompt, on_progress, document_end, visuals)
    whole, reply = torch.tensor([prompt], device=logits.device), list[int]()
    while True:
        scores = sampler.process(whole, logits.float().unsqueeze(0))
        token = _chosen(decoder, scores, sampler, None if draws is None else draws[len(reply)][None])
        whole = torch.cat([whole, token.unsqueeze(1)], 1)
        on_token(token := token.cpu())
        reply.append(int(token))
        if sampler.stops(whole, scores).all() or (draws is not None and len(reply) == len(draws)):
            return reply
        logits = decoder.step(reply[-1])


def sample_many(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    sampler: Sampler,
    draws: Tensor,
    on_progress: Report = lambda _: None,
    visuals: Sequence[Sequence[Visual]] = (),
) -> list[list[int]]:
    """Return a reply to each prompt. Repeat a prompt to get several replies to it.

    `draws` is [prompts, the most tokens in a reply], with uniform random numbers that choose the tokens. So a reply
    does not depend on the others in its batch. `on_progress` gets the number of tokens of the present text so far.
    `visuals` has each prompt's images and videos, if any has some.
    """
    replies: list[list[int]] = [[] for _ in prompts]
    batches = list(batches_of(prompts, decoder.steady_length, visuals))
    keys, visuals = _keys(prompts, visuals), visuals or [()] * len(prompts)
    for batch, following in zip_longest(batches, batches[1:]):
        own, most = [prompts[at] for at in batch], draws.shape[1]
        shared = min(_common(keys[batch[0]], keys[at]) for at in batch)
        document_end = min(shared, _common(keys[batch[0]], keys[following[0]])) if following else 0
        if decoder.can_fork(shared, max(map(len, own)) + most):
            logits = decoder.read(own[0][:shared], on_progress, document_end, visuals[batch[0]])
            found = _together(decoder, own, shared, logits, sampler, draws[batch], on_progress)
        else:
            found = [
                sample_one(decoder, prompts[at], sampler, on_progress=on_progress, draws=draws[at], visuals=visuals[at])
                for at in batch
            ]
        for at, reply in zip(batch, found, strict=True):
            replies[at] = reply
    return replies


def batches_of(
    prompts: Sequence[Prompt], steady_length: int | None = None, visuals: Sequence[Sequence[Visual]] = ()
) -> Iterator[list[int]]:
    """Yield the indices of prompts that are equal, or that differ only in a short question after one document.

    Beyond `steady_length` a prompt's length changes all its keys, so only equal prompts share there. All images and
    videos must be in the document.
    """
    prompts = _keys(prompts, visuals)
    # Where each prompt's last image or video ends.
    ends = [own[-1].tokens.stop if own else 0 for _, own in zip_longest(prompts, visuals)]
    batch: list[int] = []
    shared = longest = 0
    for at in sorted(range(len(prompts)), key=lambda at: prompts[at]):
        if batch:
            shared, longest = min(shared, _common(prompts[batch[0]], prompts[at])), max(longest, len(prompts[at]))
            tail = min(shared, _LONGEST_TAIL) if longest <= (steady_length or longest) else 0
            if longest - shared > tail or shared < max(ends[x] for x in (*batch, at)) or len(batch) == MOST_FORKS:
                yield batch
                batch = []
        if not batch:
            shared = longest = len(prompts[at])
        batch.append(at)
    yield from filter(None, [batch])


def _together(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    shared: int,
    logits: Tensor,
    sampler: Sampler,
    draws: Tensor,
    on_progress: Report,
) -> list[list[int]]:
    """All forks begin after the `shared` tokens. One whose prompt is longer is given the rest of it, token by token."""
    device, most = logits.device, draws.shape[1]
    tails, replies = [list(prompt[shared:]) for prompt in prompts], [list[int]() for _ in prompts]
    whole = torch.tensor(prompts[0][:shared], device=device).expand(len(prompts), -1)
    active, logits = list(range(len(prompts))), logits.expand(len(prompts), -1)
    with decoder.forked(len(prompts)) as forks:
        while True:
            scores = sampler.process(whole, logits.float().clone())
            tokens = _chosen(decoder, scores, sampler, draws[active, [len(replies[at]) for at in active]]).tolist()
            is_given = [bool(tails[at]) for at in active]
            tokens = [tails[at].pop(0) if tails[at] else token for at, token in zip(active, tokens, strict=True)]
            whole = torch.cat([whole, torch.tensor(tokens, device=device).unsqueeze(1)], 1)
            going_on = []
            for row, (at, has_stopped) in enumerate(zip(active, sampler.stops(whole, scores).tolist(), strict=True)):
                replies[at] += [] if is_given[row] else [tokens[row]]
                going_on += [row] if is_given[row] or not (has_stopped or len(replies[at]) == most) else []
            if not going_on:
                return replies
            if len(going_on) < len(active):
                forks.keep(going_on)
                active, whole = [active[row] for row in going_on], whole[going_on]
            logits = decoder.step_forks(whole[:, -1])
            on_progress(whole.shape[1])


def _chosen(decoder: Decoder, scores: Tensor, sampler: Sampler, draws: Tensor | None) -> Tensor:
    if not sampler.is_random:
        tokens = scores.argmax(-1)
    elif draws is None:
        tokens = scores.softmax(-1).multinomial(1).squeeze(1)
    else:
        sums = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        found = torch.searchsorted(sums, draws.to(sums).unsqueeze(1) * sums[:, -1:], right=True).squeeze(1)
        tokens = found.clamp(max=scores.shape[1] - 1)  # reached only if the scores are NaN
    # All ranks take the first rank's tokens, so that a difference in rounding cannot make them diverge.
    return decoder.ranks.sum(tokens if decoder.ranks.rank == 0 else torch.zeros_like(tokens))


def _keys(prompts: Sequence[Prompt], visuals: Sequence[Sequence[Visual]]) -> Sequence[Prompt]:
    """The prompts, changed so that those with different images differ."""
    return [keys_of(x, own).tolist() if own else x for x, own in zip_longest(prompts, visuals)]


def _common(one: Prompt, other: Prompt) -> int:
    return len(one) if one is other else common_length(np.asarray(one), np.asarray(other))
