"""Split a mixer (linear attention or Mamba-2) by heads among sequence-parallel ranks, as Ulysses does for attention.

The input and output projections run on each rank's slice of the tile. Between them, the ranks exchange tokens for
heads, and the model's own code runs on the whole tile with only this rank's heads. This requires knowing which channels
belong to which head, so only the mixers in `LAYOUTS` are split.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longspan.parallel.grid import Grid, shares
from longspan.parallel.ranks import Ranks, all_to_all
from longspan.utils.swap import swapped


class HeadLayout(NamedTuple):
    """Says which of a mixer's channels belong to which group of heads.

    A tensor's channels consist of sections, such as Q, K and V. Each section is divided equally among the groups.
    """

    groups: int  # the number of head groups, which are independent of each other until `out_proj`
    projections: Mapping[str, Sequence[int]]  # for each input projection, the widths of its sections
    convolution: Sequence[int]  # the widths of the convolution's sections
    parameters: Sequence[str]  # the names of other per-head parameters, each of which is a single section
    sizes: Sequence[str]  # the names of attributes that are proportional to the number of groups


def _gated_delta_net(mixer: Any) -> HeadLayout:
    qkv, heads = [mixer.key_dim, mixer.key_dim, mixer.value_dim], mixer.num_v_heads
    if hasattr(mixer, "in_proj_qkvz"):
        projections = {"in_proj_qkvz": [sum(qkv) + mixer.value_dim], "in_proj_ba": [2 * heads]}
    else:
        projections = {"in_proj_qkv": qkv, "in_proj_z": [mixer.value_dim], "in_proj_b": [heads], "in_proj_a": [heads]}
    sizes = "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"
    return HeadLayout(mixer.num_k_heads, projections, qkv, ("A_log", "dt_bias"), sizes)


def _mamba_2(mixer: Any) -> HeadLayout:
    convolved = [mixer.intermediate_size, *[mixer.n_groups * mixer.ssm_state_size] * 2]
    projections = {"in_proj": [mixer.intermediate_size, *convolved, mixer.num_heads]}
    sizes = "n_groups", "num_heads", "intermediate_size", "conv_dim"
    return HeadLayout(mixer.n_groups, projections, convolved, ("A_log", "dt_bias", "D", "norm.weight"), sizes)


LAYOUTS: dict[str, Callable[[Any], HeadLayout]] = {
    "Qwen3NextGatedDeltaNet": _gated_delta_net,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
    "Qwen4TextGatedDeltaNet": _gated_delta_net,
    "Qwen4MoeTextGatedDeltaNet": _gated_delta_net,
    "Qwen4ExpTextGatedDeltaNet": _gated_delta_net,
    "NemotronHMamba2Mixer": _mamba_2,
}


def divide(mixer: nn.Module, ranks: Ranks, grid: Grid) -> "DividedMixer | None":
    """Split `mixer` into as many parts as its heads and the number of ranks allow. Return None if it cannot be split.

    With more ranks than parts, the work is repeated: with 4 ranks and 2 parts, two ranks compute each part.
    """
    ways = ways_to_divide(mixer, ranks.size)
    return DividedMixer(mixer, LAYOUTS[type(mixer).__name__](mixer), ways, ranks, grid) if ways > 1 else None


def ways_to_divide(mixer: nn.Module, ranks: int) -> int:
    kind = type(mixer)
    if kind.__name__ not in LAYOUTS or not kind.__module__.startswith("transformers.models."):
        return 1
    return max(ways for ways in range(1, LAYOUTS[kind.__name__](mixer).groups + 1) if ranks % ways == 0)


class DividedMixer:
    def __init__(self, mixer: nn.Module, layout: HeadLayout, ways: int, ranks: Ranks, grid: Grid) -> None:
        self._mixer: Any = mixer
        self._layout, self._ranks, self._grid = layout, ranks, grid
        self._groups = shares(layout.groups, ways) * (ranks.size // ways)  # by rank
        self._is_mate = [rank // ways == ranks.rank // ways for rank in range(ranks.size)]
        self._own = self._groups[ranks.rank]

    def scatter(self, hidden: Tensor) -> Tensor:
        """Project this rank's slice, [1, slice, hidden], and exchange tokens for heads.

        Return [1, tile, channels]: the outputs of all input projections for this rank's heads, concatenated.
        """
        projections = self._layout.projections
        projected = [self._mixer.get_submodule(name)(hidden).squeeze(0) for name in projections]
        sections = [x for y, widths in zip(projected, projections.values(), strict=True) for x in y.split(widths, 1)]
        outgoing = [torch.cat([self._part(x, groups, 1) for x in sections], 1) for groups in self._groups]
        shape = outgoing[self._ranks.rank].shape
        incoming = all_to_all(self._ranks, [[x] for x in outgoing], [[shape]] * self._ranks.size)
        return self._grid.undeal(torch.cat([x for (x,) in incoming])).unsqueeze(0)

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """Inside this context, the mixer has only this rank's heads, and skips its input and output projections.

        It then takes the result of `scatter`, and returns the input for `gather`.
        """
        mixer, layout, convolution = self._mixer, self._layout, self._mixer.conv1d
        widths = [self._share(sum(sections), self._own) for sections in layout.projections.values()]
        with ExitStack() as stack:
            for name, stop, width in zip(layout.projections, accumulate(widths), widths, strict=True):
                stack.enter_context(swapped(mixer, name, _Columns(slice(stop - width, stop))))
            stack.enter_context(swapped(mixer, "out_proj", _Columns(slice(None))))
            for name in layout.sizes:
                stack.enter_context(swapped(mixer, name, self._share(getattr(mixer, name), self._own)))
            stack.enter_context(swapped(convolution, "groups", mixer.conv_dim))
            for name, x in convolution.named_parameters():
                own = torch.cat([self._part(section, self._own, 0) for section in x.split(layout.convolution)])
                stack.enter_context(swapped(convolution, name, own))
            for path in layout.parameters:
                owner, _, name = path.rpartition(".")
                module = mixer.get_submodule(owner)
                stack.enter_context(swapped(module, name, self._part(getattr(module, name), self._own, 0)))
            yield

    def gather(self, mixed: Tensor) -> Tensor:
        """Exchange heads for tokens, and apply `out_proj`: from [tile, this rank's channels] to [1, slice, hidden]."""
        slices, width = self._grid.deal(mixed).chunk(self._ranks.size), self._mixer.out_proj.in_features
        outgoing = [[x if is_mate else x[:, :0]] for x, is_mate in zip(slices, self._is_mate, strict=True)]
        shapes = [
            [(len(slices[0]), self._share(width, groups) if is_mate else 0)]
            for groups, is_mate in zip(self._groups, self._is_mate, strict=True)
        ]
        incoming = all_to_all(self._ranks, outgoing, shapes)
        return self._mixer.out_proj(torch.cat([x for (x,) in incoming], 1).unsqueeze(0))

    def _share(self, size: int, groups: slice) -> int:
        return size // self._layout.groups * (groups.stop - groups.start)

    def _part(self, section: Tensor, groups: slice, dim: int) -> Tensor:
        each = section.shape[dim] // self._layout.groups
        return section.narrow(dim, groups.start * each, (groups.stop - groups.start) * each)


class _Columns(NamedTuple):
    """Replaces a projection that is computed elsewhere. It only selects `columns` from its input."""

    columns: slice

    def __call__(self, x: Tensor) -> Tensor:
        return x[..., self.columns]
