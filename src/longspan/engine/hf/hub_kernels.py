"""On a GPU, transformers 5.27 swaps kernels from the hub into a model as it loads, and again on `train` and `eval`.

No test, trace or self-check has seen that code, so the engine runs the model's own.
"""

import warnings

from torch import nn
from transformers import PreTrainedModel

from longspan.utils.errors import Refused

_REMEDY = "Load the model with use_kernels=False."


def remove_hub_kernels(model: PreTrainedModel) -> None:
    """Also ends the swapping, which would begin on a model that was loaded on the CPU once it has moved."""
    is_swapped = any(map(_has_hub_kernel, model.modules()))
    if not (is_swapped or getattr(model, "use_kernels", False)):
        return
    # A KernelConfig may have fused modules, and transformers 5.17 cannot undo any swap.
    if getattr(model, "kernel_config", None) or not hasattr(model, "reset_kernels"):
        raise Refused(f"This model has kernels from the hub that cannot be taken out again. {_REMEDY}")
    model.reset_kernels()
    if is_swapped:
        warnings.warn(
            f"prepare has put the model's own code back in place of kernels from the hub. {_REMEDY}", stacklevel=4
        )


def check_no_hub_kernels(model: PreTrainedModel) -> None:
    if getattr(model, "use_kernels", False):
        raise Refused("Kernels from the hub were switched on after `prepare`. Call longspan.prepare again.")


def _has_hub_kernel(module: nn.Module) -> bool:
    """A function that can be swapped, such as RoPE, is wrapped in a module that its caller holds."""
    parts = [module, *vars(module).get("_kernel_funcs", {}).values()]
    return any(hasattr(type(x), "kernel_layer_name") and "_kernel_repo" in vars(x) for x in parts)
