"""Remove the kernels that transformers downloads from the hub, so that the engine runs the model's own code.

On a GPU, transformers 5.27 swaps such kernels into a model when it loads, and again on `train()` and `eval()`. Our
tests, memory estimates and self-checks do not cover them.
"""

import warnings

from torch import nn
from transformers import PreTrainedModel

from longspan.utils.errors import Refused

_REMEDY = "Load the model with use_kernels=False."


def remove_hub_kernels(model: PreTrainedModel) -> None:
    """Restore the model's own code, and turn off future swaps.

    A model that was loaded on the CPU has no hub kernels yet, but would get them after moving to a GPU.
    """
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
    """Whether a hub kernel has replaced `module`, or a function that it calls.

    transformers wraps replaceable functions, such as RoPE, in modules that the caller keeps in `_kernel_funcs`.
    """
    parts = [module, *vars(module).get("_kernel_funcs", {}).values()]
    return any(hasattr(type(x), "kernel_layer_name") and "_kernel_repo" in vars(x) for x in parts)
