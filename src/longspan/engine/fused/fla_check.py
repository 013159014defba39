"""Decide whether to use flash-linear-attention (FLA).

Its kernels must first match plain PyTorch on this device, with the model's head shapes.
"""

import functools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.fused.checking import INSTALL, Function, FusedChoice, find_problem, is_installed, with_gradients
from longspan.engine.fused.fla import fla_rules
from longspan.engine.hf.delta_rule import DeltaRule, Rule, RuleHeads, heads_of, rule_mixers
from longspan.engine.hf.mixer_heads import ways_to_divide
from longspan.engine.hf.structure import layers_of
from longspan.utils.notices import notify

_RUN = 70  # tokens: one of FLA's chunks of 64, and a part of the next


def choose_fla(model: PreTrainedModel, device: torch.device, dtype: torch.dtype, ranks: int = 1) -> FusedChoice | None:
    """Decide whether to use FLA for a model that computes in `dtype`, with `ranks` ranks sharing each row.

    Return None if the model has no delta rule. A CUDA device without an index stands for a GPU that `longspan plan`
    only estimates for, and is assumed to have FLA.
    """
    found = next((each for layer in layers_of(model) for each in rule_mixers(layer)), None)
    if not found:
        return None
    if reason := _obstacle(device, dtype):
        return FusedChoice(False, reason)
    if device.type == "cuda" and device.index is None:
        return FusedChoice(True, "assumed: it comes with the extra longspan[gpu]")
    (mixer, rule), heads = found, heads_of(found[0])
    # FLA compiles and tunes its kernels for each number of heads, so check with the number that one rank will run.
    own = heads.share(math.ceil(heads.keys / ways_to_divide(mixer, ranks)))
    if not (problem := _find_fault(rule, own, device, dtype)):
        return FusedChoice(True, "its delta rule matched plain PyTorch, forward and backward")
    notify(
        f"flash-linear-attention's {problem}, so linear attention runs in plain PyTorch, which is slower. "
        "Upgrade fla-core and triton, and make sure that Triton can find a C compiler."
    )
    return FusedChoice(False, f"auto: its {problem}")


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "auto: it needs a GPU"
    if dtype.itemsize > 2:
        return "auto: it would round float32 to TF32"
    return None if is_installed("fla") or device.index is None else INSTALL


@functools.cache
def _find_fault(rule: DeltaRule, heads: RuleHeads, device: torch.device, dtype: torch.dtype) -> str | None:
    fused, plain, inputs = fla_rules(rule), rule.plain, rule.sample(heads, 2 * _RUN, dtype)
    training = (with_gradients(_in_two_runs(x.chunked, x.chunked, _RUN)) for x in (fused, plain))
    decoding = (torch.no_grad()(_in_two_runs(x.chunked, x.recurrent, 1)) for x in (fused, plain))
    for name, (ours, theirs) in (("chunked", training), ("recurrent", decoding)):
        if problem := find_problem(ours, theirs, inputs, device, dtype):
            return f"{name} kernel {problem}"
    return None


def _in_two_runs(first: Rule, second: Rule, second_length: int) -> Function:
    """Return a function that runs its input in two parts, like two tiles.

    `first` starts without a state. `second` continues from its final state, on the last `second_length` tokens.
    """

    def run(*inputs: Tensor) -> list[Tensor]:
        results: list[Tensor] = []
        for rule, part in ((first, slice(-second_length)), (second, slice(-second_length, None))):
            q, k, v, g, beta = (x[:, part] for x in inputs)
            state = results[-1] if results else None
            results += rule(
                q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
            )
        return results

    return run
