"""Samples replies from the model that is being trained, on all ranks together."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from longspan.dataset.encode import Asked, Encoder
from longspan.dataset.visuals.vision import read_ahead
from longspan.engine.generation.sampling import Sampler, batches_of, sample_many
from longspan.engine.prepare import causal_lm
from longspan.launch.world import World
from longspan.models.frozen import Frozen
from longspan.models.runner import TiledRunner
from longspan.objectives.reward_model import RewardModel
from longspan.options.schema import WorkloadOptions
from longspan.parallel.layout import Layout


@dataclass(frozen=True)
class Actor:
    model: nn.Module
    frozen: Frozen | None  # the reference or the teacher
    reward_model: RewardModel | None  # only the main process loads it
    encoder: Encoder
    stop_tokens: Sequence[int]
    options: WorkloadOptions
    world: World
    layout: Layout

    def sample(self, asked: Sequence[Asked], step: int | None) -> list[list[int]]:
        """Return a reply to each prompt, on every rank. A reply ends with a stop token, unless it was cut off.

        The replies depend only on the weights, the seed, the step and the prompts. So a resumed run samples the same
        ones, on any number of ranks, and every validation (`step` None) uses the same random numbers.
        """
        lm, was_training = causal_lm(self.model), self.model.training
        decoder = TiledRunner(self.options).decoder(lm)  # a new one, because the weights have changed
        prompts, visuals = [each.ids for each in asked], [each.visuals for each in asked]
        batches = list(batches_of(prompts, decoder.steady_length, visuals=visuals))
        numbers = np.array_split(np.arange(len(batches)), self.layout.data_size)[self.layout.data_rank]
        own = [at for number in numbers for at in batches[number]]
        draws, heartbeat = self._draws(prompts, step)[own], self.world.heartbeat
        read_ahead([[asked[at] for at in own]], self.layout.sequence.size, self.layout.sequence.rank)
        self.model.eval()
        with decoder.running():
            replies = sample_many(
                decoder,
                [prompts[at] for at in own],
                self._sampler,
                draws,
                lambda _: heartbeat.beat(),
                visuals=[visuals[at] for at in own],
            )
        self.model.train(was_training)
        gathered = self.world.everyone.gather(dict(zip(own, replies, strict=True)))
        found = {at: reply for each in gathered for at, reply in each.items()}
        return [found[at] for at in range(len(prompts))]

    @cached_property
    def _sampler(self) -> Sampler:
        options = self.options
        warpers = [TemperatureLogitsWarper(options.temperature)]
        warpers += [TopKLogitsWarper(options.top_k)] if options.top_k else []
        warpers += [TopPLogitsWarper(options.top_p)] if options.top_p else []
        stops = torch.tensor(self.stop_tokens, dtype=torch.long, device=causal_lm(self.model).device)
        return Sampler(LogitsProcessorList(warpers), lambda ids, _: (ids[:, -1:] == stops).any(1), is_random=True)

    def _draws(self, prompts: Sequence[list[int]], step: int | None) -> torch.Tensor:
        draws, seen = [], Counter[int]()
        for prompt in prompts:
            seen[key := zlib.crc32(np.array(prompt, np.int32).tobytes())] += 1
            seed = [self.options.seed, 0 if step is None else (step + 1) % 2**32, key, seen[key]]
            draws.append(np.random.RandomState(seed).random_sample(self.options.max_completion_length))
        return torch.from_numpy(np.array(draws))
