"""What sees the past through a state and not through attention: linear attention, Mamba-2 and short convolutions.

Such a **mixer** runs on one document's part of a tile at a time, and is handed the state as if it were generating.
On several ranks each runs it on the whole tile and keeps its own slice, unless `mixer_heads.py` divides it.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import hub_kernels

from longspan.attention.blockwise import Span
from longspan.parallel.exchange import own_slice, whole_tile
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

State = dict[str, Tensor]

_WAITING = "waiting", "waiting ids"  # in a state: the inputs of a token that the rest of it does not have yet


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """Every known one has a convolution over time."""
    return [x for x in layer.children() if any(isinstance(part, nn.Conv1d) for part in x.modules())]


def mixer_of(layer: nn.Module) -> nn.Module | None:
    return next(iter(mixers_of(layer)), None)


def token_ids_in(mixer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The ids among what its layer passes after the hidden states, if it takes them. Qwen4's n-gram layer does."""
    _, _, *names = inspect.signature(type(mixer).forward).parameters
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return [given["input_ids"]] if "input_ids" in names else []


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
    *ids: Tensor,
) -> tuple[Tensor, State]:
    """The mixer's output for this rank's slice, and the state after the tile. For generation.

    `forward` is the mixer's own. `documents` are the tile's, and the last one `continues` in the next tile or not.
    """
    whole = [whole_tile(ranks, grid, x[0]).unsqueeze(0) for x in (hidden, *ids)]
    step, first, outputs = _advance if continues else mix_run, documents[0].start, []
    for origin, start, stop in documents:
        run = [x[:, start - first : stop - first] for x in whole]
        output, state = step(mixer, forward, run, state if start > origin else {})
        outputs.append(output)
    return own_slice(ranks, grid, torch.cat(outputs)).unsqueeze(0), state


def mix_run(
    mixer: nn.Module, forward: Callable[..., Tensor], run: Sequence[Tensor], state: State
) -> tuple[Tensor, State]:
    """The output, [tokens, hidden], and the state after it. For training.

    `run` is the hidden states, [1, tokens, hidden], and the ids if the mixer takes them.
    One token after a state would take the kernel for decoding, whose GPU form has no backward pass. So it is run
    twice over for its output, and then waits in the state to be run again in front of the next tokens.
    """
    count, earlier = run[0].shape[1], {name: x for name, x in state.items() if name not in _WAITING}
    if _WAITING[0] in state:
        run = [torch.cat([state[name], x], 1) for name, x in zip(_WAITING, run, strict=False)]
    if run[0].shape[1] == 1:
        output, _ = _advance(mixer, forward, [torch.cat([x, x], 1) for x in run], earlier)
        return output[:1], earlier | {name: x.clone() for name, x in zip(_WAITING, run, strict=False)}
    output, after = _advance(mixer, forward, run, earlier)
    return output[-count:], after


def _advance(
    mixer: nn.Module, forward: Callable[..., Tensor], run: Sequence[Tensor], state: State
) -> tuple[Tensor, State]:
    names = inspect.signature(type(mixer).forward).parameters.keys() & {"cache", "cache_params", "past_key_values"}
    if len(names) != 1:
        raise Refused(f"{type(mixer).__name__} takes no cache, so its state cannot be carried from tile to tile.")
    carry, (hidden, *ids) = _Carry(state), run
    keywords = dict.fromkeys(names, carry) | dict(zip(["input_ids"], ids, strict=False))
    return forward(hidden, **keywords)[0], carry.after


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
        """[1, channels, tokens] or [1, tokens], after the inputs that came before them."""
        past = self.get_conv_state(state_idx=state_idx)
        whole = torch.cat([new.new_zeros(*new.shape[:-1], conv_kernel_size) if past is None else past, new], -1)
        self.after[f"conv {state_idx}"] = whole[..., -conv_kernel_size:].contiguous()
        return whole

    def update_recurrent_state(self, state: Tensor, _: int, state_idx: int = 0) -> Tensor:
        self.after[f"recurrent {state_idx}"] = state
        return state
