"""What a trace is given, and what it finds."""

import math
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from longspan.engine.planner.meter import Work
from longspan.parallel.grid import Grid


class TraceSpec(NamedTuple):
    """What is traced."""

    model: PreTrainedModel  # real, or on the meta device
    device_type: str  # that it is meant for
    grid: Grid = Grid()
    attn_impl: str = "auto"
    packed: bool = False  # its frozen matrices are yet to be quantised
    accumulates: bool = True  # its parameters already have gradients, as in all calls of a step but the first
    tensor: int = 1  # ranks that its layers have been split among
    is_divided: bool = False  # its weights are split or sharded
    liger: bool = False  # its norms and its loss are Liger's
    fla: bool = False  # its delta rule is flash-linear-attention's

    @property
    def autocast(self) -> torch.dtype | None:
        """The caller's, at this moment."""
        return torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None

    def without_loss(self) -> "TraceSpec":
        """For a call whose last stage is not the loss, and so has no kernel of Liger's to save memory."""
        return self._replace(liger=False)


class Footprint(NamedTuple):
    """Of one rank at one tile size. Bytes and work are per token of the rank's slices, unless it says otherwise."""

    working: float  # bytes that do not grow with length
    resident: float  # always on the device: rotary tables and indices
    hidden: float  # stored for each layer
    attention: float  # the same, when attention's results are kept
    kv: float  # per token of the whole stream
    kv_gradients: float  # the same
    sent: float = 0  # to other ranks, for each layer
    layer: Work = Work()  # of the mean layer, forward and backward, without attention's kernel
    ends: Work = Work()  # of the embedding and the head
    graph: float = 0  # for each layer, when its graph is kept
    is_bound: bool = False  # by arithmetic, and not traced
    traced_tokens: int = 0  # whose keys and values `working` includes
    first_call_saving: float = 0  # of `working`

    def of_first_call(self) -> "Footprint":
        """Of a step, which has no gradients yet."""
        return self._replace(working=self.working - self.first_call_saving, first_call_saving=0)


class Graphs(NamedTuple):
    """Of layers that are not recomputed."""

    sizes: tuple[float, ...]  # bytes that each of the model's layers keeps for a token
    beyond: float = math.inf  # bytes that the loss or a tile's backward pass takes on top of them all
    first_call_saving: float = 0  # of `beyond`

    def of_first_call(self) -> "Graphs":
        return self._replace(beyond=self.beyond - self.first_call_saving, first_call_saving=0)


class Trace(NamedTuple):
    peak: float  # bytes on the device, besides weights and their gradients
    footprint: Footprint
    flops: float = 0  # of the traced layers and the head, with a fused kernel's attention
    graphs: Graphs = Graphs(())
