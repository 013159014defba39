"""Mixtures of experts with quantised weights on a GPU, by tracing the engine's allocations. It needs no GPU.

`make benchmark-experts ARGS="qwen3-30b-a3b"` takes the names of some shapes, and by default all.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from longspan.engine.offload.tiers import TierLimits
from longspan.engine.planner.trace import trace
from longspan.models.blueprint import make_blueprint
from longspan.models.placement import choose_placement
from longspan.options.resolve import check_values, complete
from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import survey
from longspan.utils.devices import GIB
from longspan.utils.errors import Refused

TOKENS, CARD = 131072, "24GiB"
QLORA: dict[str, Any] = {"tuner_type": "qlora"}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_dropout": 0}
OFFLOADED = {"offload_weights": True}
# A folder in shapes/, what to call the run, and its flags. qwen4-moe is transformers' defaults with one n-gram layer.
CASES = [
    ("qwen3-30b-a3b", "QLoRA", QLORA),
    ("qwen3-30b-a3b", "QLoRA, `--quant_experts false`", QLORA | {"quant_experts": False}),
    ("qwen3-30b-a3b", "QLoRA, weights offloaded", QLORA | OFFLOADED),
    ("qwen3-30b-a3b", "QLoRA on the experts too, weights offloaded", QLORA | ON_EXPERTS | OFFLOADED),
    ("gpt-oss-20b", "LoRA on MXFP4", {}),
    ("qwen4-moe", "QLoRA, weights offloaded", QLORA | OFFLOADED),
]


def figures(shape: str, flags: dict[str, Any]) -> str:
    """With the settings that `sft` would choose, on a host with room for all that is offloaded."""
    given = {"model": Path(__file__).parent / "shapes" / shape, "max_length": TOKENS, "device_memory": CARD}
    options = complete(check_values(given | {"host_memory": "1024GiB"} | flags), needs_data=False)
    blueprint = make_blueprint(options, choose_placement("bfloat16", device_type="cuda"))
    estimator = Estimator(blueprint, survey(blueprint.options, blueprint.placement.device, 1))
    planned, weights = estimator.at(TOKENS), estimator.weights
    if planned.shortage:
        return f"{weights.weights / GIB:.1f} | | does not fit |"
    assert planned.choice
    # Every tile, through a layer of each kind. Activations would fill the rest of the device, so all are offloaded.
    plan = replace(planned.choice.plan, limits=TierLimits(0))
    peak = weights.device + trace(estimator.spec, plan, TOKENS, depth=2).peak
    host = planned.host + planned.choice.memory.stored
    return f"{weights.weights / GIB:.1f} | {plan.tile_size:,} | {peak / GIB:.1f} | {host / GIB:.0f}"


def main() -> None:
    shapes = list(dict.fromkeys(shape for shape, *_ in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=shapes, help=", ".join(shapes))
    asked = parser.parse_args().shapes
    if unknown := set(asked) - set(shapes):
        parser.error(f"There is no shape {min(unknown)}. Use {', '.join(shapes)}.")
    print(f"A row of {TOKENS:,} tokens on a card of {CARD}, in bf16 with LoRA rank 8. Sizes are GiB.\n")
    print("| Shape | Run | Weights on the GPU | Tile | GPU peak | Host |\n|---|---|--:|--:|--:|--:|")
    for shape, run, flags in (case for case in CASES if case[0] in asked):
        try:
            print(f"| {shape} | {run} | {figures(shape, flags)} |", flush=True)
        except Refused as error:
            print(f"| {shape} | {run} | refused: {error} | | | |", flush=True)


if __name__ == "__main__":
    main()
