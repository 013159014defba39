"""Sharded weights. FSDP2 and DeepSpeed's ZeRO-3 gather a module's weights whenever it is called.

Once for each tile that would be slow, and would hang ranks whose rows differ. So their hooks are hidden from the
tiles, and each layer is gathered once for its forward pass and once for its backward pass. The two ends stay gathered.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

Stage = Callable[[Tensor | None], Tensor | None]  # from the previous stage's link to its own

_FSDP, _ZERO = ("torch.distributed.fsdp",), ("deepspeed.runtime.zero", "deepspeed.utils.nvtx")
_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _Hooks(NamedTuple):
    """One module's, by kind."""

    sharding: dict[str, OrderedDict[int, Any]]
    others: dict[str, OrderedDict[int, Any]]


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id")


def is_fsdp_managed(layer: nn.Module) -> bool:
    """Whether its weights are gathered for each pass, even if they are whole just now."""
    return hasattr(layer, "unshard") or any(map(is_sharded, layer.parameters()))


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves weights gathered after a forward pass that has no backward pass. All ranks must free them together.

    Otherwise `state_dict()` frees them on the rank that calls it, which then gathers alone.
    """
    units: list[Any] = [module for module in model.modules() if hasattr(module, "reshard")]
    for unit in units:
        unit.reshard()


class ShardingHooks:
    """Of one call of the model. With no sharded weights it does nothing."""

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
        """For every stage, forward and backward."""
        with ExitStack() as stack:
            for module, hooks in self._hooks.items():
                stack.enter_context(_with_hooks(module, hooks.others))
            yield

    def ends(self, parameters: Sequence[Tensor], stages: Callable[[], Tensor]) -> Tensor:
        """Run all stages, which give the loss, with the two ends' parameters gathered."""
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

        # FSDP2 sees one call, from link to link, and hangs its backward hooks on those.
        forward = layer.forward
        with _with_hooks(layer, self._hooks[layer].sharding), swapped(layer, "forward", inside):
            return nn.Module.__call__(layer, link)

    def _zero_layer(self, parameters: Sequence[Tensor], link: Tensor | None, stage: Stage) -> Tensor | None:
        def gather(_: Tensor) -> None:
            self._visiting.close()  # the layer after this one has handed over its gradients by now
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
            "The tiled engine cannot run weights that stay sharded while they compute (DTensor tensor parallelism), or "
            "FSDP 1. Use fully_shard on each decoder layer and on the whole model, or `longspan sft --tp_size`."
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
