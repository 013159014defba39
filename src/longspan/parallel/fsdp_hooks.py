"""Run tiles on sharded weights, under FSDP2 or DeepSpeed's ZeRO-3.

Both libraries use hooks to gather a module's weights on every call. Gathering for every tile would be slow, and would
hang if ranks had different numbers of tiles. So the hooks are removed while tiles run, and each layer is gathered once
for its forward pass and once for its backward pass. The weights outside the layers (the embedding, final norm and head)
stay gathered.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

# Runs one layer on all tiles. It takes and returns a link: the tensor that connects consecutive stages in the autograd
# graph.
Stage = Callable[[Tensor | None], Tensor | None]

_FSDP, _ZERO = ("torch.distributed.fsdp",), ("deepspeed.runtime.zero", "deepspeed.utils.nvtx")
_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _Hooks(NamedTuple):
    """A module's hooks, split into the sharding library's and all others. The keys are the names in `_KINDS`."""

    sharding: dict[str, OrderedDict[int, Any]]
    others: dict[str, OrderedDict[int, Any]]


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id")


def is_fsdp_managed(layer: nn.Module) -> bool:
    """Whether FSDP2 or ZeRO-3 shards this layer's weights, even if they are gathered at the moment."""
    return hasattr(layer, "unshard") or any(map(is_sharded, layer.parameters()))


def sharding_groups(layer: nn.Module) -> list["dist.ProcessGroup"]:
    """The process groups that take part in gathering this layer's weights. Call this before its forward pass."""
    reshard(layer)  # an earlier call may have left the weights gathered, and then they do not name their groups
    weight: Any = next(filter(is_sharded, layer.parameters()), None)
    if weight is None:
        return []
    if hasattr(weight, "ds_id"):
        group: Any = weight.ds_process_group or dist.group.WORLD
        return [group]
    return [weight.device_mesh.get_group(axis) for axis, x in enumerate(weight.placements) if not x.is_replicate()]


def reshard(model: nn.Module) -> None:
    """Free the weights that FSDP2 leaves gathered after a forward pass with no backward pass. Call this on all ranks.

    Otherwise `state_dict()` would free them only on the rank that calls it. That rank would then start the next
    all-gather without the others.
    """
    units: list[Any] = [module for module in model.modules() if hasattr(module, "reshard")]
    for unit in units:
        unit.reshard()


class ShardingHooks:
    """Controls when sharded weights are gathered during one call of the model. Does nothing if none are sharded."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._hooks = {x: _sort_hooks(x) for x in model.modules() if _has_hook(x, _FSDP) or _has_hook(x, _ZERO)}
        self._is_zero = any(hasattr(x, "ds_id") for x in model.parameters())
        self.are_sharded = bool(self._hooks) or self._is_zero
        self._visiting = ExitStack()
        if stray := [x for x in self._hooks if _has_hook(x, _FSDP) and x is not model and x not in layers]:
            raise Refused(
                f"{type(stray[0]).__name__} is an FSDP2 unit of its own, and would be gathered for every tile. "
                "Call fully_shard on each decoder layer and then on the whole model, and on nothing else."
            )

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Remove the sharding hooks inside this context. Every stage must run in it, forward and backward."""
        with ExitStack() as stack:
            for module, hooks in self._hooks.items():
                stack.enter_context(_with_hooks(module, hooks.others))
            yield

    def ends(self, parameters: Sequence[Tensor], stages: Callable[[], Tensor]) -> Tensor:
        """Run `stages` and return their loss, with the `parameters` outside the layers (embedding, head) gathered."""
        _check_gathered(parameters)
        if not self._is_zero:
            return stages()
        with _gathered(parameters):
            loss = stages()

        def gather(_: Tensor) -> None:
            stack = ExitStack()
            stack.enter_context(_gathered(parameters))
            stack.push(self._visiting)
            torch.autograd.Variable._execution_engine.queue_callback(stack.close)

        if loss.requires_grad:
            loss.register_hook(gather)
        return loss

    def layer(self, layer: nn.Module, link: Tensor | None, stage: Stage) -> Tensor | None:
        """Run a layer's stage with its parameters gathered, and have them gathered again for its backward pass."""
        if self._is_zero:
            return self._zero_layer(list(layer.parameters()), link, stage)

        def checked(link: Tensor | None) -> Tensor | None:
            _check_gathered(layer.parameters())
            return stage(link)

        if layer not in self._hooks:
            return checked(link)

        def inside(link: Tensor | None) -> Tensor | None:
            with _with_hooks(layer, self._hooks[layer].others), swapped(layer, "forward", forward):
                return checked(link)

        # FSDP2 sees the whole stage as one call of the layer, and attaches its backward hooks to the input and output
        # links.
        forward = layer.forward
        with _with_hooks(layer, self._hooks[layer].sharding), swapped(layer, "forward", inside):
            return nn.Module.__call__(layer, link)

    @contextmanager
    def gathered(self, layer: Any) -> Iterator[None]:
        """Gather a layer's parameters outside its own forward and backward pass. All ranks must do so together."""
        with ExitStack() as stack:
            if self._is_zero:
                stack.enter_context(_gathered(list(layer.parameters())))
            elif any(map(is_sharded, layer.parameters())):
                layer.unshard()
                stack.callback(layer.reshard)
            yield

    def _zero_layer(self, parameters: Sequence[Tensor], link: Tensor | None, stage: Stage) -> Tensor | None:
        def gather(_: Tensor) -> None:
            self._visiting.close()  # free the next layer's weights: its backward pass has finished by now
            self._visiting.enter_context(_gathered(parameters))

        with _gathered(parameters):
            link = stage(link)
        if link is not None:
            link.register_hook(gather)
        return link


def _gathered(parameters: Sequence[Tensor]) -> Any:
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(list(parameters))


def _check_gathered(parameters: Iterable[Tensor]) -> None:
    if any(hasattr(x, "device_mesh") or hasattr(x, "_fsdp_flattened") for x in parameters):
        raise Refused(
            "The tiled engine does not support FSDP 1, or weights that stay sharded during the forward pass (DTensor "
            "tensor parallelism). "
            "Use fully_shard on each decoder layer and on the whole model, or `longspan sft --tp_size`."
        )


def _origin(hook: Any) -> str:
    return getattr(hook, "__module__", None) or ""


def _has_hook(module: nn.Module, origin: tuple[str, ...]) -> bool:
    return any(_origin(hook).startswith(origin) for hook in module._forward_pre_hooks.values())


def _sort_hooks(module: nn.Module) -> _Hooks:
    hooks = _Hooks({kind: OrderedDict() for kind in _KINDS}, {kind: OrderedDict() for kind in _KINDS})
    for kind in _KINDS:
        for key, hook in getattr(module, kind).items():
            (hooks.sharding if _origin(hook).startswith(_FSDP + _ZERO) else hooks.others)[kind][key] = hook
    return hooks


@contextmanager
def _with_hooks(module: nn.Module, hooks: dict[str, OrderedDict[int, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in _KINDS:
            stack.enter_context(swapped(module, kind, hooks[kind]))
        yield
