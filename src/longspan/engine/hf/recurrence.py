"""Run mixers in tiles. A mixer is a module that sees earlier tokens through a state, instead of through attention.

Linear attention, Mamba-2 and short convolutions are mixers. A mixer runs on one document's part of a tile at a time,
and gets its state through a cache, as in generation. With several ranks, every rank runs it on the whole tile and keeps
only its own slice of the output, unless `mixer_heads.py` splits it by heads.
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

# State keys for the hidden states and id of a single token that has yet to update the state (see `mix_run`).
_WAITING = "waiting", "waiting ids"


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's mixers. They are recognised by their `nn.Conv1d`, which every known mixer has."""
    return [x for x in layer.children() if any(isinstance(part, nn.Conv1d) for part in x.modules())]


def mixer_of(layer: nn.Module) -> nn.Module | None:
    return next(iter(mixers_of(layer)), None)


def token_ids_in(mixer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return `[input_ids]` from a mixer's arguments if it takes them, as Qwen4's n-gram layer does. Otherwise `[]`.

    `args` are the positional arguments after the hidden states.
    """
    _, _, *names = inspect.signature(type(mixer).forward).parameters
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return [given["input_ids"]] if "input_ids" in names else []


def without_gpu_packages() -> AbstractContextManager[None]:
    """Return a context that stops transformers 5.17 from calling flash-linear-attention for a model on the CPU.

    That version skips the package only while exporting a model, so the context pretends to export.
    """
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
    """Run a mixer on one tile during generation. Return the output for this rank's slice, and the new state.

    `forward` is the mixer's stock method. `documents` are the tile's documents, and `continues` says whether the last
    of them continues in the next tile.
    """
    whole = [whole_tile(ranks, grid, x[0]).unsqueeze(0) for x in (hidden, *ids)]
    step, first, outputs = _advance if continues else mix_run, documents[0].start, []
    for origin, start, stop in documents:
        run = [x[:, start - first : stop - first] for x in whole]
        output, state = step(mixer, forward, run, state if start > origin else {})
        outputs.append(output)
    return own_slice(ranks, grid, torch.cat(outputs)).unsqueeze(0), state


def mix_each(
    mixer: nn.Module, forward: Callable[..., Tensor], states: State, hidden: Tensor, *ids: Tensor
) -> tuple[Tensor, State]:
    """Advance several replies by one token each. `hidden` is [1, replies, hidden], and a state has a row for each."""
    output, after = _advance(mixer, forward, [x.transpose(0, 1) for x in (hidden, *ids)], states, is_batch=True)
    return output.transpose(0, 1), after


def mix_run(
    mixer: nn.Module, forward: Callable[..., Tensor], run: Sequence[Tensor], state: State
) -> tuple[Tensor, State]:
    """Run a mixer on consecutive tokens during training. Return the output, [tokens, hidden], and the new state.

    `run` holds the hidden states, [1, tokens, hidden], followed by the token ids if the mixer takes them.

    A single token needs a workaround. The mixer would use its decoding kernel, which has no backward pass on a GPU. So
    the token is duplicated, and only the first output is kept. The state is not advanced. Instead the token is saved in
    it, and is run again in front of the next tokens.
    """
    count, earlier = run[0].shape[1], {name: x for name, x in state.items() if name not in _WAITING}
    if _WAITING[0] in state:
        run = [torch.cat([state[name], x], 1) for name, x in zip(_WAITING, run, strict=False)]
    if run[0].shape[1] == 1:
        output, _ = _advance(mixer, forward, [torch.cat([x, x], 1) for x in run], earlier)
        return output[:1], earlier | {name: x.clone() for name, x in zip(_WAITING, run, strict=False)}
    output, after = _advance(mixer, forward, run, earlier)
    return output if len(output) == count else output[1:], after


def _advance(
    mixer: nn.Module, forward: Callable[..., Tensor], run: Sequence[Tensor], state: State, is_batch: bool = False
) -> tuple[Tensor, State]:
    names = inspect.signature(type(mixer).forward).parameters.keys() & {"cache", "cache_params", "past_key_values"}
    if len(names) != 1:
        raise Refused(f"{type(mixer).__name__} takes no cache, so its state cannot be carried from tile to tile.")
    carry, (hidden, *ids) = _Carry(state), run
    keywords = dict.fromkeys(names, carry) | dict(zip(["input_ids"], ids, strict=False))
    output = forward(hidden, **keywords)
    return output if is_batch else output.squeeze(0), carry.after


class _Carry:
    """Implements the part of transformers' cache interface (5.17 and later) that a mixer uses.

    transformers' cache updates states in place. This class leaves the old state unchanged, and collects the new one in
    `after`.
    """

    record_past = True  # makes mixers avoid their in-place code path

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
        """Return `new` ([1, channels, tokens] or [1, tokens]) with the convolution's earlier inputs put in front."""
        past = self.get_conv_state(state_idx=state_idx)
        whole = torch.cat([new.new_zeros(*new.shape[:-1], conv_kernel_size) if past is None else past, new], -1)
        self.after[f"conv {state_idx}"] = whole[..., -conv_kernel_size:].contiguous()
        return whole

    def update_recurrent_state(self, state: Tensor, _: int, state_idx: int = 0) -> Tensor:
        self.after[f"recurrent {state_idx}"] = state
        return state
