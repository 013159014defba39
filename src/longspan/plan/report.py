"""A plan in words."""

import math
from typing import Any

from longspan.devices import GIB
from longspan.engine.planner.choose import PlanChoice
from longspan.plan.estimate import LONGEST, Estimate, Estimator

_PARTS = {
    "weights": "by arithmetic",
    "gradients": "by arithmetic, in fp32",
    "optimizer": "by arithmetic",
    "gathered": "by arithmetic: sharded weights while they compute, and their gradients",
    "activations": "traced",
    "tile": "traced: one tile's activations or logits, and copies under way",
    "K/V": "traced: one layer's keys and values, and their gradients",
    "positions": "traced: rotary tables and indices",
    "store": "traced: what waits for the backward pass",
    "graphs": "traced: activations that are kept to save time (--keep_layers)",
    "update": "what the optimizer's step needs beyond that",
    "file": "the unquantised weights, which the system drops when it needs the room",
    "heap": "estimated: freed memory that is kept for reuse, which is faster",
    "process": "Python and its libraries, as in this process",
}


def describe_store(estimate: Estimate) -> str:
    assert estimate.choice
    return describe_choice(estimate.choice)


def describe_choice(choice: PlanChoice) -> str:
    """Where activations wait, and what else the planner chose."""
    plan, memory = choice.plan, choice.memory
    places = {"the device": memory.stored, "the host": memory.host, "the disk": memory.disk}
    words = [f"activations wait on {' and '.join(place for place, size in places.items() if size)}"]
    if plan.keep_layers:
        words.append(f"{plan.keep_layers:.3g} layers are not recomputed")
    words.append(f"attention's results are {'kept' if plan.keep_attention else 'computed again'}")
    return "; ".join(words + ["K/V are streamed"] * plan.stream_kv)


def render(estimator: Estimator, estimate: Estimate, result: dict[str, Any], notices: list[str]) -> str:
    blueprint, options, machine = estimator.blueprint, estimator.blueprint.options, estimator.machine
    tuning = "full tuning" if options.tuner_type == "full" else f"LoRA rank {options.lora_rank}"
    bits = f" on {options.quant_bits}-bit weights" if options.quant_bits else ""
    facts = {
        "model": f"{options.model} ({blueprint.source.config.model_type}), {options.torch_dtype}, {tuning}{bits}",
        "device": f"{blueprint.placement.device.type}, {machine.capacity / GIB:.1f} GiB ({machine.notes['device']})",
        "rows": f"{result['max_length']:,} tokens, {options.per_device_train_batch_size} in a batch",
    }
    if (ranks := estimator.data_groups * options.ranks_per_row) > 1:
        facts["ranks"] = (
            f"{ranks} = data {estimator.data_groups} x sequence {options.sequence_parallel_size} x tensor "
            f"{options.tp_size}; --shard {options.shard}{'; recommended' * ('layout' in result)}"
        )
    if blueprint.grid:
        facts["exchange"] = str(blueprint.grid.grid)
    if estimate.choice:
        facts["settings"] = f"tiles of {estimate.choice.plan.tile_size}; {describe_store(estimate)}"

    table = [(name, size, _PARTS[name]) for name, size in estimate.parts.items() if size]
    table.append(("device", estimate.device, f"of {machine.usable / GIB:.2f} usable"))
    table.append(("stock model", result["baseline_device_gib"] * GIB, "traced: on one device, with checkpointing"))
    for name, size, there in (("host", estimate.host, machine.host), ("disk", estimate.disk, machine.disk)):
        if there:
            table.append(
                (name, size, f"{f'of {there / GIB:.2f} usable, ' if there < math.inf else ''}{machine.notes[name]}")
            )

    outlook = {}
    if result.get("sent_gib"):
        outlook["sent"] = f"{result['sent_gib']:.2f} GiB from each rank in a step's layers"
        if options.shard == "none":
            outlook["sent"] += f", and {estimator.weights.gradients / GIB:.2f} GiB of gradients summed"
    if estimate.choice:
        outlook["time"] = (
            f"about {_duration(result['call_seconds'])} a batch, {_duration(result['step_seconds'])} a step"
        )
        outlook[""] = f"estimated, with {result['time_assumes']}"
    longest = result["max_length_that_fits"]
    outlook["longest row"] = f"{longest:,} tokens{' or more' * (longest >= LONGEST)}" if longest else "none fits"

    lines = [f"{name:<13}{text}" for name, text in facts.items()]
    lines += [
        "",
        f"{'for one rank':<13}{'GiB':>9}",
        *(f"{x:<13}{size / GIB:>9,.2f}  {text}" for x, size, text in table),
        "",
    ]
    lines += [f"{name:<13}{text}" for name, text in outlook.items()]
    lines += [f"note: {notice}" for notice in notices]
    verdict = (
        f"It fits. Run:\n  {result['command']}"
        if result["fits"]
        else refusal(estimator, estimate, result["remedies"], longest)
    )
    return "\n".join([*lines, "", verdict])


def refusal(estimator: Estimator, estimate: Estimate, remedies: list[str], longest: int) -> str:
    ways = remedies + [f"--max_length {longest} --truncation_strategy delete"] * (longest > 0)
    full = estimator.blueprint.options.tuner_type == "full"
    tried = f"It would fit with: {'; or '.join(ways)}." if ways else "Use a smaller model or a larger device."
    tried += " Or name a larger disk as --offload_dir." * (estimate.shortage == "disk")
    tried += " --tuner_type lora needs far less." * full
    return f"It does not fit: it needs {estimator.describe_shortage(estimate)}. {tried}"


def _duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("h", 3600), ("min", 60)) if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"
