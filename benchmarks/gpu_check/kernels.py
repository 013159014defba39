"""longspan's own kernels at real shapes, against their plain forms: the check and the timing that `auto` decides by."""

from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check import FAILED, INCOMPLETE, NOT_APPLICABLE, PASSED, finish
from benchmarks.gpu_check.machine import DEVICE, DTYPE, IS_REAL
from benchmarks.gpu_check.model import SHAPES
from longspan.attention.check import Heads
from longspan.engine.fused.checking import INSTALL, Race, obstacle_to_own_kernels
from longspan.engine.fused.experts import usual_experts
from longspan.engine.fused.experts_check import Form, race_experts
from longspan.engine.fused.sparse_check import race_sparse

BUDGET = 2048 if IS_REAL else 16
HEADS = {"Qwen4-MoE": (16, 2, 256), "DeepSeek-V3.2, 4 of its 128 heads": (4, 4, 192)}
MIXTURES = "qwen3-30b-a3b", "gpt-oss-20b"
_NARROW = {} if IS_REAL else {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


def races() -> Iterator[tuple[str, Race]]:
    for name, heads in HEADS.items():
        for sparsity in (2, 16, 64):
            found = race_sparse(Heads(DEVICE, DTYPE, *heads), BUDGET, sparsity)
            yield f"Sparse attention of {name}: {BUDGET:,} queries, {sparsity * BUDGET:,} keys", found
    for shape in MIXTURES:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / shape, **_NARROW), dtype=DTYPE)
        yield f"Experts of {shape}", race_experts(Form.of(usual_experts(model, model.config)[0]), DEVICE, DTYPE)


def main() -> int:
    if obstacle := obstacle_to_own_kernels(DEVICE, DTYPE):
        print(f"The kernels are not used ({obstacle}).")
        return INCOMPLETE if obstacle == INSTALL else NOT_APPLICABLE
    print("Times are of a forward and a backward pass. `auto` times sparse attention at the middle number of keys.\n")
    print("| Case | Error | Fused, ms | Plain, ms | Faster |\n|---|--:|--:|--:|---|")
    status = PASSED
    for case, (problem, error, seconds, plain_seconds) in races():
        faster = f"NO: the kernel {problem}" if problem else "plain" if seconds > plain_seconds else "fused"
        print(f"| {case} | {error:.0e} | {1000 * seconds:.1f} | {1000 * plain_seconds:.1f} | {faster} |")
        status = FAILED if problem else status
    return status


if __name__ == "__main__":
    finish(main())
