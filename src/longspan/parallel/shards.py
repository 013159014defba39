"""ZeRO-style sharding with FSDP2.

Each decoder layer is one FSDP2 unit, gathered once for all its tiles. The embedding and the head belong to the root
unit.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from longspan.parallel.ranks import Ranks


def shard(
    model: nn.Module,
    layers: Sequence[nn.Module],
    ranks: Ranks,
    mesh: DeviceMesh,
    device: torch.device,
    dtype: torch.dtype,
    full: bool,
    offload: bool,
    pin: bool = True,
) -> None:
    """Shard the parameters that are on the meta device, and allocate their memory. The caller loads the values.

    Trainable parameters must be in fp32. They are the optimizer's master weights, and are cast to `dtype` when
    gathered. If `full` is false, a layer stays gathered from its forward pass until its backward pass.
    """
    settings: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=pin and device.type == "cuda") if offload else OffloadPolicy(),
        "ignored_params": {x for x in model.parameters() if not x.is_meta},
    }
    units = [fully_shard(x, reshard_after_forward=full and x is not model, **settings) for x in (*layers, model)]
    for unit in units:
        unit.set_gradient_divide_factor(1)  # each rank's loss is already its share of the mean
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_custom_all_gather(_Watched(ranks))  # type: ignore[arg-type]
        unit.set_custom_reduce_scatter(_Watched(ranks))  # type: ignore[arg-type]
    home = torch.device("cpu") if offload else device
    model._apply(lambda x: torch.empty_like(x, device=home) if x.is_meta else x)  # `to_empty` would also wipe buffers


def keep_gradients_wide(model: nn.Module) -> None:
    """Keep gradients in fp32. Otherwise autograd rounds them to the gathered weights' dtype before FSDP2 sums them."""
    units: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    for unit in units:
        unit.unshard()
        for parameter in unit.parameters():
            if parameter.requires_grad:
                parameter.grad_dtype = torch.float32
        unit.reshard()


class _Watched:
    """Runs FSDP2's all-gather and reduce-scatter inside `Ranks.around`, so the watchdog and `comm_share` see them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any = None, **_: Any) -> None:
        # torch 2.13 renamed both collectives.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        with self._ranks.around():
            if op is None:
                gather(output_tensor, input_tensor, group)
            else:
                scatter(output_tensor, input_tensor, op, group)
