"""Several continuations (forks) of one cached text, which advance together by one token each.

All forks attend to the one copy of the text's keys and values, in one block. Each also attends to its own keys, and the
two results are merged by their log-sum-exp. The text's cache is never changed, so other forks can follow.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.attention.blockwise import merge, with_sinks
from longspan.attention.kernel import sum_dtype
from longspan.attention.sparse import SparseKernel
from longspan.engine.generation.cached_attention import CachedAttention
from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.hf.indexer import IndexerCall, IndexState, map_tokens
from longspan.engine.hf.recurrence import State, mix_each

_GROWTH = 64  # a fork's own keys get room for this many more tokens at a time


class Forks:
    """The model sees the forks' tokens as one sequence, in which every token has the same position."""

    def __init__(self, cached: CachedAttention, states: Mapping[nn.Module, Any], length: int, count: int) -> None:
        """The text has `length` tokens. `states` has its state for each recurrent module and each indexer."""
        self._cached, self._length, self.position = cached, length, length
        self._own: dict[nn.Module, Tensor] = {}  # by layer: K and V, as [2, forks, K/V heads, tokens, dim]
        self._indexed = {module: [x] * count for module, x in states.items() if isinstance(x, IndexState)}
        self._mixed: dict[nn.Module, State] = {
            module: {name: x.repeat_interleave(count, 0) for name, x in state.items()}
            for module, state in states.items()
            if module not in self._indexed
        }

    def keep(self, forks: list[int]) -> None:
        """Drop all other forks, such as those whose replies have ended."""
        self._own = {module: x[:, forks] for module, x in self._own.items()}
        self._indexed = {module: [states[at] for at in forks] for module, states in self._indexed.items()}
        self._mixed = {module: {name: x[forks] for name, x in each.items()} for module, each in self._mixed.items()}

    def attend(self, request: AttentionRequest) -> Tensor:
        first = self.position + 1 - request.window if request.window else 0
        first = max(first, self.position - self.position % request.chunk if request.chunk else 0)
        selection = request.selection
        in_text = None if selection is None else selection.where(selection < self._length, -1)
        out, lse = self._attend_to_own(request, max(first - self._length, 0))
        merge(out, lse, *self._cached.attend_to_cached(request._replace(selection=in_text), first))
        return (out if request.sinks is None else with_sinks(out, lse, request.sinks)[0]).to(request.q.dtype)

    def _attend_to_own(self, request: AttentionRequest, first: int) -> tuple[Tensor, Tensor]:
        q, wide, count = request.q, sum_dtype(request.q.dtype), self.position - self._length + 1
        k, v = self._appended(request, count)[:, :, :, first:count].to(wide)
        with torch.autocast(q.device.type, enabled=False):
            scores = q.to(wide).unflatten(1, (k.shape[1], -1)) @ k.mT * request.scale
            if request.softcap:
                scores = request.softcap * torch.tanh(scores / request.softcap)
            if request.selection is not None:
                places = (request.selection - self._length + 1).clamp(min=0).long()  # 0 stands for any key of the text
                is_seen = places.new_zeros(len(q), count + 1, dtype=torch.bool).scatter_(1, places, True)
                scores = scores.where(is_seen[:, None, None, 1 + first :], torch.finfo(wide).min)
            return (scores.softmax(-1) @ v).flatten(1, 2), scores.logsumexp(-1).flatten(1)

    def _appended(self, request: AttentionRequest, count: int) -> Tensor:
        new = torch.stack([request.k, request.v])
        own = self._own.get(request.module)
        if own is None or own.shape[3] < count:
            room = new.new_empty(*new.shape[:3], _GROWTH, new.shape[3])
            own = self._own[request.module] = room if own is None else torch.cat([own, room], 3)
        own[:, :, :, count - 1] = new
        return own

    def mix(self, mixer: nn.Module, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        output, self._mixed[mixer] = mix_each(mixer, forward, self._mixed[mixer], *inputs)
        return output

    def select(self, indexer: nn.Module, forward: Callable[..., Tensor], arguments: Mapping[str, Any]) -> Tensor:
        """Return the keys that each fork's token sees. The model's indexer takes one fork at a time."""
        run, states, found = range(self.position, self.position + 1), self._indexed[indexer], []
        workspace = SparseKernel().workspace(arguments["hidden_states"].device.type)
        for at, before in enumerate(states):
            own = map_tokens(partial(torch.narrow, dim=1, start=at, length=1), arguments)
            selections, states[at] = IndexerCall(indexer, forward, own, run.start).select(run, [run], before, workspace)
            found += selections
        return torch.cat(found).unsqueeze(0)
