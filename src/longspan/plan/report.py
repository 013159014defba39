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
    "store": "traced: saved for the backward pass, and not offloaded",
    "graphs": "traced: activations of layers that are not recomputed (--keep_layers)",
    "update": "what the optimizer's step needs beyond that",
    "file": "the unquantised weights, which the system drops when it needs the room",
    "heap": "estimated: freed memory that is kept for reuse, which is faster",
    "process": "Python and its libraries, as in this process",
}
_LABELS = {"store": "activations", "graphs": "kept layers"}  # for people, where the key in the JSON is the code's word


def describe_store(estimate: Estimate) -> str:
    assert estimate.choice
    return describe_choice(estimate.choice)


def describe_choice(choice: PlanChoice) -> str:
    """What is offloaded and what is recomputed."""
    plan, memory = choice.plan, choice.memory
    tiers = " and ".join(tier for tier, size in (("the host", memory.host), ("the disk", memory.disk)) if size)
    if not tiers:
        words = ["no activations are offloaded"]
    elif memory.stored:
        words = [f"some activations are offloaded to {tiers}"]
    else:
        words = [f"activations are offloaded to {tiers}"]
    if plan.keep_layers:
        words.append(f"{plan.keep_layers:.3g} layers are not recomputed")
    words.append("attention's outputs are kept" if plan.keep_attention else "attention is recomputed")
    if plan.stream_kv:
        words.append("K/V are streamed")
    return "; ".join(words)


def render(estimator: Estimator, estimate: Estimate, result: dict[str, Any], notices: list[str]) -> str:
    blueprint, options, machine = estimator.blueprint, estimator.blueprint.options, estimator.machine
    tuning = "full tuning" if options.tuner_type == "full" else f"LoRA rank {options.lora_rank}"
    bits = f" on {options.quant_bits}-bit weights" if options.quant_bits else ""
    facts = {
        "model": f"{options.model} ({blueprint.source.config.model_type}), {options.torch_dtype}, {tuning}{bits}",
        "device": f"{blueprint.placement.device.type}, {machine.capacity / GIB:.1f} GiB ({machine.notes['device']})",
        "rows": f"{result['max_length']:,} tokens, {options.per_device_train_batch_size} in a batch",
    }
    if result.get("largest_tree"):
        facts["rows"] += f"; planned for a tree of {result['largest_tree']:,}"
    if result.get("sharing"):
        facts["sharing"] = result["sharing"]
    if (ranks := estimator.data_groups * options.ranks_per_row) > 1:
        facts["ranks"] = (
            f"{ranks} = data {estimator.data_groups} x sequence {options.sequence_parallel_size} x tensor "
            f"{options.tp_size}; --shard {options.shard}"
        )
        if "layout" in result:
            facts["ranks"] += "; recommended"
    if blueprint.grid:
        facts["exchange"] = str(blueprint.grid.grid)
    if estimate.choice:
        facts["settings"] = f"tiles of {estimate.choice.plan.tile_size}; {describe_store(estimate)}"

    table = [(_LABELS.get(name, name), size, _PARTS[name]) for name, size in estimate.parts.items() if size]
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
    outlook["longest row"] = f"{longest:,} tokens" if longest else "none fits"
    if longest >= LONGEST:
        outlook["longest row"] += " or more"

    lines = [f"{name:<13}{text}" for name, text in facts.items()]
    lines += [
        "",
        f"{'for one rank':<13}{'GiB':>9}",
        *(f"{x:<13}{size / GIB:>9,.2f}  {text}" for x, size, text in table),
        "",
    ]
    lines += [f"{name:<13}{text}" for name, text in outlook.items()]
    lines += [f"note: {notice}" for notice in notices]
    return "\n".join([*lines, "", verdict(estimator, estimate, result)])


def verdict(estimator: Estimator, estimate: Estimate, result: dict[str, Any]) -> str:
    if result["fits"]:
        return f"It fits. Run:\n  {result['command']}"
    return refusal(estimator, estimate, result["remedies"], result["max_length_that_fits"])


def refusal(estimator: Estimator, estimate: Estimate, remedies: list[str], longest: int) -> str:
    ways = list(remedies)
    if longest:
        ways.append(f"--max_length {longest} --truncation_strategy delete")
    tried = f"It would fit with: {'; or '.join(ways)}." if ways else "Use a smaller model or a larger device."
    if estimate.shortage == "disk":
        tried += " Or name a larger disk as --offload_dir."
    if estimator.blueprint.options.tuner_type == "full":
        tried += " --tuner_type lora needs far less."
    return f"It does not fit: it needs {estimator.describe_shortage(estimate)}. {tried}"


def _duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("h", 3600), ("min", 60)) if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"
