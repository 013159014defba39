"""Layers that see the past through a state and not through attention: linear attention and short convolutions.

Their **mixer** runs on one document's part of a tile at a time, and is handed the state as if it were generating.
On several ranks each runs it on the whole tile and keeps its own slice: exact, and no faster than one rank.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import hub_kernels

from longspan.attention.blockwise import Span
from longspan.errors import Refused
from longspan.parallel.exchange import own_slice, whole_tile
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.swap import swapped

State = dict[str, Tensor]

_WAITING = "waiting"  # in a state: the input of a token that the rest of it does not have yet


def mixer_of(layer: nn.Module) -> nn.Module | None:
    """Every known one begins with a convolution over time."""
    return next((x for x in layer.children() if any(isinstance(part, nn.Conv1d) for part in x.modules())), None)


def without_gpu_packages() -> AbstractContextManager[None]:
    """For a model on the CPU. transformers 5.17 would call flash-linear-attention there, unless it is exporting."""
    if hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"):  # later versions look at the device
        return nullcontext()
    return swapped(hub_kernels, "is_torchdynamo_exporting", lambda: True)


def mix(
    mixer: nn.Module,
    forward: Callable[..., Tensor],
    documents: Sequence[Span],
    continues: bool,
    ranks: Ranks,
    grid: Grid,
    state: State,
    hidden: Tensor,
) -> tuple[Tensor, State]:
    """The mixer's output for this rank's slice, and the state after the tile. For generation.

    `forward` is the mixer's own. `documents` are the tile's, and the last one `continues` in the next tile or not.
    """
    whole, first, outputs = whole_tile(ranks, grid, hidden[0]).unsqueeze(0), documents[0].start, []
    for origin, start, stop in documents:
        step = _advance if continues else mix_run
        output, state = step(mixer, forward, whole[:, start - first : stop - first], state if start > origin else {})
        outputs.append(output)
    return own_slice(ranks, grid, torch.cat(outputs)).unsqueeze(0), state


def mix_run(mixer: nn.Module, forward: Callable[..., Tensor], run: Tensor, state: State) -> tuple[Tensor, State]:
    """The output, [tokens, hidden], for `run`, [1, tokens, hidden], and the state after it. For training.

    One token after a state would take the kernel for decoding, whose GPU form has no backward pass. So it is run
    twice over for its output, and then waits in the state to be run again in front of the next tokens.
    """
    count, earlier = run.shape[1], {name: x for name, x in state.items() if name != _WAITING}
    if _WAITING in state:
        run = torch.cat([state[_WAITING], run], 1)
    if run.shape[1] == 1:
        return _advance(mixer, forward, run.expand(-1, 2, -1), earlier)[0][:1], earlier | {_WAITING: run.clone()}
    output, after = _advance(mixer, forward, run, earlier)
    return output[-count:], after


def _advance(mixer: nn.Module, forward: Callable[..., Tensor], run: Tensor, state: State) -> tuple[Tensor, State]:
    names = inspect.signature(type(mixer).forward).parameters.keys() & {"cache", "cache_params", "past_key_values"}
    if len(names) != 1:
        raise Refused(f"{type(mixer).__name__} takes no cache, so its state cannot be carried from tile to tile.")
    carry = _Carry(state)
    return forward(run, **dict.fromkeys(names, carry))[0], carry.after


class _Carry:
    """As much of transformers' cache as a mixer uses, in 5.17 and since. That one would write in place."""

    record_past = True  # which steers mixers away from their in-place path

    def __init__(self, before: State) -> None:
        self._before = before
        self.after: State = {}

    @property
    def layers(self) -> dict[int, "_Carry"]:
        return defaultdict(lambda: self)

    @property
    def recurrent_states(self) -> list[Tensor | None]:
        return [self.get_recurrent_state()]

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self._before)

    def is_recording_past(self, *_: Any) -> bool:
        return True

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def get_conv_state(self, _: int = 0, state_idx: int = 0) -> Tensor | None:
        return self._before.get(f"conv {state_idx}")

    def get_recurrent_state(self, _: int = 0, state_idx: int = 0) -> Tensor | None:
        return self._before.get(f"recurrent {state_idx}")

    def update_conv_state(self, new: Tensor, _: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """[1, channels, tokens], after the inputs that came before them."""
        past = self.get_conv_state(state_idx=state_idx)
        whole = torch.cat([new.new_zeros(*new.shape[:2], conv_kernel_size) if past is None else past, new], -1)
        self.after[f"conv {state_idx}"] = whole[..., -conv_kernel_size:].contiguous()
        return whole

    def update_recurrent_state(self, state: Tensor, _: int, state_idx: int = 0) -> Tensor:
        self.after[f"recurrent {state_idx}"] = state
        return state
