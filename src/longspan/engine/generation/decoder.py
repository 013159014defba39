"""The engine for generation. A prompt runs through all layers a tile at a time; only its last token gets logits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.attention.blockwise import Span
from longspan.attention.sparse import SparseKernel
from longspan.batch.prefix_tree import common_length
from longspan.batch.visual import Visual, keys_of, visuals_in
from longspan.engine.fused.experts import expert_adapters, own_experts
from longspan.engine.fused.inplace_ops import fused_forwards
from longspan.engine.fused.sparse_check import ChosenSparseKernel
from longspan.engine.generation.cached_attention import CachedAttention, TokenRun
from longspan.engine.generation.forks import Forks
from longspan.engine.generation.prompt_features import PromptFeatures
from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.hf.embed_and_head import run_head, run_stock, whole_row_frequencies
from longspan.engine.hf.indexer import IndexerCall, IndexState, indexer_of, map_tokens
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.recurrence import mix, mixer_of, mixers_of, token_ids_in
from longspan.engine.hf.structure import decoder_of, layers_of, text_config
from longspan.engine.hf.temperature import counting_from, tempered_in
from longspan.engine.offload.copy_stream import Copier
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import prefetching_hooks
from longspan.engine.planner.tower import VisualSizes, tower_memory
from longspan.engine.settings import CallPlan
from longspan.engine.vision.layout import VisualLayout
from longspan.engine.vision.whole import edge_before
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.utils.swap import swapped


class _Mark(NamedTuple):
    """A saved point in the prompt that the decoder can rewind to.

    Some models cannot rewind to just any token: a recurrent state cannot be undone, and a sliding window drops old
    keys.
    """

    length: int
    states: dict[nn.Module, Any]  # the state of each recurrent module and each indexer


class _Enough(Exception):
    """Ends a pass early."""


class Decoder:
    """Generates text. It caches what it has read, so a prefix shared with the last prompt is not computed again.

    All ranks must make the same calls, inside `running`, and all of them get the logits. After the model's weights
    have changed, call `forget`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        plan: CallPlan,
        copier: Copier,
        ranks: Ranks | None = None,
        offloaded: Sequence[nn.Module] = (),
        steady_length: int | None = None,
    ) -> None:
        """Beyond `steady_length` the model's rotary frequencies depend on the length."""
        self._model, self._plan, self._copier, self._offloaded = model, plan, copier, offloaded
        self.ranks, self._layers, self.steady_length = ranks or Ranks(), layers_of(model), steady_length
        self._mixers = [mixer for layer in self._layers for mixer in mixers_of(layer)]
        self._indexers = [indexer for indexer in map(indexer_of, self._layers) if indexer]
        self._tempered = tempered_in(self._layers)
        self._last_layer = set() if mixer_of(self._layers[-1]) else set(self._layers[-1].modules())
        self._has_two_tables = any(getattr(x, "rope_type", "") == "longrope" for x in decoder_of(model).children())
        self._run = TokenRun(0, 0, Ranks())
        self._forks: Forks | None = None
        self._tower_peak = 0.0  # the bytes of the device that the KV cache leaves to the vision tower
        self.reused = 0  # how many tokens of the last prompt came from the cache
        self.forget()

    def forget(self) -> None:
        self._ids: list[int] = []
        self._visuals: Sequence[Visual] = ()  # those of the last prompt, which may have been read only in part
        # Added to a reply token's index to get its position. In Qwen, an image takes fewer positions than tokens.
        self._shift = 0
        self._states: dict[nn.Module, Any] = {}
        # The length that the rotary frequencies were chosen for, even if that prompt's prefill was cancelled.
        self._prompt_length = 0
        self._marks: deque[_Mark] = deque(maxlen=3)
        # The mark at `document_end`, if any; kept apart so that newer marks do not evict it.
        self._document_end: list[_Mark] = []
        self._store = Store(self._plan.limits, self._copier)
        self._store.reserve(int(min(self._tower_peak, self._plan.limits.device)))
        sparse = ChosenSparseKernel(text_config(self._model), self._plan.attn_impl)
        self._attention = CachedAttention(self._store, self.ranks, self._plan.attn_impl, sparse)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._plan.experts or expert_adapters(self._layers):  # otherwise transformers' choice waits less
                stack.enter_context(own_experts(self._layers, text_config(self._model), self._plan.experts))
            for layer in self._layers:
                stack.enter_context(fused_forwards(layer, False, self._model.dtype, fla=self._plan.fla))
                stack.enter_context(exact_quantised_layers(layer))
            for mixer in self._mixers:
                stack.enter_context(swapped(mixer, "forward", partial(self._mix, mixer, mixer.forward)))
            for indexer in self._indexers:
                stack.enter_context(swapped(indexer, "forward", partial(self._select, indexer, indexer.forward)))
            stack.enter_context(prefetching_hooks(self._offloaded, self._copier))
            yield

    def read(
        self,
        ids: Sequence[int],
        on_progress: Callable[[int], None] = lambda _: None,
        document_end: int = 0,
        visuals: Sequence[Visual] = (),
    ) -> Tensor:
        """Prefill `ids`, and return the logits for the next token.

        Later prompts are expected to share the first `document_end` tokens, so the decoder stays able to rewind to
        there. `on_progress` is called with the number of tokens read so far. If it raises, those tokens stay in the
        cache. `visuals` are the prompt's images and videos.
        """
        layout = VisualLayout.of_prompt(self._model, ids, visuals) if visuals else None
        images = layout.both_ways if layout else ()
        if (peak := tower_memory(self._model, VisualSizes.of(visuals)).peak) > self._tower_peak:
            self._tower_peak = peak
            self.forget()  # the cache may have filled that memory
        with self._or_forget():
            self._go_back(ids, visuals, images)
            self.reused, self._prompt_length, self._visuals = len(self._ids), len(ids), visuals
            self._shift = layout.last_position + 1 - len(ids) if layout else 0
        # A run's length is a multiple of the number of ranks, so it may end a little before `document_end`.
        near_end = range(document_end + 1 - self.ranks.size, document_end + 1)
        self._document_end = [mark for mark in self._document_end if mark.length in near_end]
        runs = self._runs(self.reused, document_end, len(ids), images)
        device = self._copier.device
        features = PromptFeatures(self._model, layout, runs, self.ranks, self._store, device) if layout else None
        last: deque[Tensor] = deque(maxlen=1)

        def keep_last(_: nn.Module, __: Any, result: Any) -> None:
            hidden = result[0] if isinstance(result, tuple) else result
            last.append(hidden[0, -1:].clone())
            raise _Enough

        frequencies = whole_row_frequencies(self._model, len(ids) - 1 + self._shift)
        with frequencies, closing(features) if features else nullcontext():
            for run in runs:
                with self._or_forget():
                    self._marks.append(_Mark(run.start, dict(self._states)))
                    if run.start and run.start in near_end and not self._document_end:
                        self._document_end = [self._marks[-1]]
                    self._attention.forget(min(mark.length for mark in (*self._document_end, *self._marks)))
                    self._ids += ids[run.start : run.stop]
                    with suppress(_Enough), self._layers[-1].register_forward_hook(keep_last):
                        self._pass(run, run is runs[-1], features)
                on_progress(run.stop)
            return run_head(self._model, last.pop())[0]

    def step(self, token: int) -> Tensor:
        """Read one more token, and return the logits for the next."""
        # LongRoPE switches to its long frequencies here, so every cached key must be recomputed.
        if self._has_two_tables and len(self._ids) == self.steady_length:
            return self.read([*self._ids, token], visuals=self._visuals)
        with self._or_forget():
            self._ids.append(token)
            return self._pass(TokenRun(len(self._ids) - 1, len(self._ids), Ranks()), is_wanted=True)

    def can_fork(self, start: int, stop: int) -> bool:
        """Whether forks can run from `start` tokens to `stop`. They cannot where LongRoPE changes every cached key."""
        return not (self._has_two_tables and start <= (self.steady_length or 0) < stop)

    @contextmanager
    def forked(self, count: int) -> Iterator[Forks]:
        """Continue what was read in `count` ways, with `step_forks`. Afterwards the cache is as it was before."""
        with swapped(self, "_forks", Forks(self._attention, self._states, len(self._ids), count)):
            assert self._forks
            yield self._forks

    def step_forks(self, tokens: Tensor) -> Tensor:
        """Read one more token in each fork, and return each fork's logits for the next."""
        forks = self._forks
        assert forks
        positions = torch.full_like(tokens, forks.position)
        with counting_from(self._tempered, positions):
            logits = run_stock(self._model, tokens, positions + self._shift, forks.attend)[0]
        forks.position += 1
        return logits

    @contextmanager
    def _or_forget(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # only some layers have cached the last tokens, so the cache is unusable
            self.forget()
            raise

    def _runs(self, start: int, document_end: int, stop: int, images: Sequence[range]) -> list[TokenRun]:
        """Cut the tokens from `start` to `stop` into runs of at most a tile, with a cut near `document_end`.

        The last few tokens are not divided among the ranks, so that every rank gets the final logits. No cut falls
        inside one of `images`. If that leaves no run that the ranks can divide equally, each computes the next image.
        """
        ranks, size = self.ranks, self._plan.tile_size * self.ranks.size
        sliced = stop - 1 - (stop - 1 - start) % ranks.size if ranks.size > 1 else stop
        middle = min(max(start, document_end - (document_end - start) % ranks.size), sliced)
        runs = []
        while start < stop:
            most = min(start + size, middle if start + ranks.size <= middle else sliced)
            ends = range(most - (most - start) % ranks.size, start, -ranks.size)
            if end := next((x for x in ends if edge_before(images, x) == x), None):
                runs.append(TokenRun(start, end, ranks, images))
            else:
                end = next((x.stop for x in images if start < x.stop and x.start < most), stop)
                runs.append(TokenRun(start, end, Ranks(), images))
            start = end
        return runs

    def _go_back(self, ids: Sequence[int], visuals: Sequence[Visual], images: Sequence[range]) -> None:
        """Rewind the cache to the latest possible point in the prefix that it shares with the new prompt, `ids`.

        The prompt's last token is always read again, because its logits are needed.
        """
        cached = keys_of(self._ids, visuals_in(self._visuals, 0, len(self._ids)))
        shared = edge_before(images, common_length(cached, keys_of(ids, visuals)[:-1]))
        lengths = max(len(self._ids), self._prompt_length), len(ids)
        are_long = [self.steady_length is not None and length > self.steady_length for length in lengths]
        if any(are_long) and not (all(are_long) and self._has_two_tables):
            shared = 0
        places = [mark for mark in (*self._document_end, *self._marks) if mark.length <= shared]
        if shared == len(self._ids) or (not self._states and (places or not self._attention.forgets)):
            places.append(_Mark(shared, self._states))
        length, states = max(places, key=lambda mark: mark.length, default=_Mark(0, {}))
        if not length:
            return self.forget()
        self._states = dict(states)
        self._document_end = [mark for mark in self._document_end if mark.length <= length]
        while self._marks and self._marks[-1].length >= length:
            self._marks.pop()
        del self._ids[length:]
        return self._attention.truncate(length)

    def _pass(self, run: TokenRun, is_wanted: bool, features: PromptFeatures | None = None) -> Tensor:
        def attend(request: AttentionRequest) -> Tensor:
            # Only the last layer's K/V are needed, so skip the rest of the pass.
            if not is_wanted and request.module in self._last_layer:
                self._attention.keep(run, request)
                raise _Enough
            return self._attention.attend(run, request)

        self._run, own, device = run, run.own, self._copier.device
        tokens = torch.tensor(self._ids[own.start : own.stop], device=device)
        positions = torch.arange(own.start, own.stop, device=device)
        shown = features.shown_in(run) if features else nullcontext((positions + self._shift, None))
        with counting_from(self._tempered, positions), shown as (positions, visuals):
            return run_stock(self._model, tokens, positions, attend, visuals)[0, -1]

    def _mix(
        self, mixer: nn.Module, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        inputs = hidden_states, *token_ids_in(mixer, args, kwargs)
        if self._forks:
            return self._forks.mix(mixer, forward, *inputs)
        (start, stop, sharing, _), before = self._run, self._states.get(mixer, {})
        documents, grid = [Span(0, start, stop)], Grid(sharing.size)
        output, self._states[mixer] = mix(mixer, forward, documents, True, sharing, grid, before, *inputs)
        return output

    def _select(self, indexer: nn.Module, forward: Callable[..., Tensor], /, **arguments: Any) -> Tensor:
        if self._forks:
            return self._forks.select(indexer, forward, arguments)
        run, before = self._run, self._states.get(indexer, IndexState())
        call = IndexerCall(indexer, forward, map_tokens(lambda x: run.whole(x[0]).unsqueeze(0), arguments), run.start)
        workspace = SparseKernel().workspace(self._copier.device.type)
        selections, self._states[indexer] = call.select(range(run.start, run.stop), [run.own], before, workspace)
        return torch.cat(selections).unsqueeze(0)
