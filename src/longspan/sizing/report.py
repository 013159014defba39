"""The text that `longspan plan` prints. The start-up summary of a training run reuses some of its lines."""

import math
from typing import Any, NamedTuple

from longspan.engine.fused.checking import FusedChoice
from longspan.engine.planner.memory import PlanChoice
from longspan.engine.schedule import Schedule
from longspan.engine.settings import CallPlan
from longspan.sizing.estimate import LONGEST, Estimate, Estimator
from longspan.sizing.limits import LongestRow
from longspan.sizing.machine import FLAGS
from longspan.sizing.verdict import gib_rounded_up
from longspan.utils.devices import GIB
from longspan.utils.text import counted, percent

_PARTS = {
    "weights": "calculated from the model's shapes",
    "gradients": "calculated, in fp32",
    "optimizer": "calculated: the optimizer's state",
    "gathered": "calculated: full copies of the sharded weights that are in use, and their gradients",
    "activations": "{basis}",
    "tile": "{basis}: one tile's activations or logits, and copies in progress",
    "K/V": "{basis}: one layer's keys and values, and their gradients",
    "tower": "estimated: what the vision tower needs for the largest image, beyond the tile and K/V",
    "positions": "{basis}: RoPE tables and position indices",
    "store": "{basis}: saved on the device for the backward pass",
    "graphs": "{basis}: extra activations of the layers that are not recomputed (--keep_layers)",
    "update": "extra memory that the optimizer step needs for a moment",
    "one_step": "subtracted: in a one-step run, the optimizer's state is created after the activations are freed",
    "file": "cached file pages of weights that were quantised or stacked; the system frees them if memory is short",
    "heap": "estimated: freed memory that the allocator keeps, because reusing it is faster",
    "process": "Python and its libraries, estimated from this process",
}
# The label that is printed for a part, where it differs from the part's key in the JSON result.
_LABELS = {"store": "activations", "graphs": "kept layers", "one_step": "one step"}
_STOCK = "for comparison, the unmodified model on one device with gradient checkpointing"
_RESOURCES = {"device": "the device's memory", "host": "the host's memory", "disk": "the disk"}
_UNITS = ("days", 86400), ("h", 3600), ("min", 60)

Lines = list[tuple[str, str]]  # a label, which may be empty, and its text


class Findings(NamedTuple):
    planned: Estimate
    least: Estimate
    stock: Estimate
    longest: LongestRow


def describe_store(estimate: Estimate) -> str:
    assert estimate.choice
    return describe_choice(estimate.choice)


def describe_choice(choice: PlanChoice) -> str:
    """Say what the chosen plan offloads and what it recomputes."""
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
    if limited := plan.limited:
        words += _describe_schedule(limited)
    else:
        words.append("attention's outputs are kept" if plan.keep_attention else "attention is recomputed")
    if plan.stream_kv:
        words.append("the current layer's keys and values are offloaded")
    return "; ".join(words)


def _describe_schedule(schedule: Schedule) -> list[str]:
    layers, again = len(schedule.layers), sum(map(bool, schedule.attention_counts.values()))
    words = [f"attention is recomputed in {again} of {layers} layers" if again else "attention's outputs are kept"]
    if reruns := schedule.rerun_counts.total():
        held = f"the inputs of at most {schedule.most_inputs} of {layers} layers are held"
        words.insert(0, f"{held}, and the others are made again in {counted(reruns, 'more run')} of a layer")
    return words


def describe_recurrence(fla: FusedChoice) -> str:
    return f"{'flash-linear-attention' if fla.is_on else 'plain PyTorch'} ({fla.reason})"


def describe_kernels(estimator: Estimator) -> dict[str, str]:
    """Say which kernels the model's linear attention, sparse attention and experts run on, if it has any."""
    said = {"recurrence": describe_recurrence(estimator.fla)} if estimator.fla else {}
    for name, choice in (("sparse", estimator.sparse), ("experts", estimator.experts)):
        if choice and estimator.blueprint.placement.device.type == "cuda":
            said[name] = f"{'fused kernels' if choice.is_on else 'plain PyTorch'} ({choice.reason})"
    return said


def describe_length(length: int, ranks: int) -> str:
    """Give a row's length, and each device's part of it when `ranks` devices share the row."""
    share = "all on one device" if ranks == 1 else f"split among {ranks} devices"
    return f"seq_len={length} → shard_len={math.ceil(length / ranks)} (tokens in the longest row, {share})"


def describe_plan(estimator: Estimator, found: Findings, result: dict[str, Any]) -> str:
    outlook = [*_describe_least(estimator, found), *_describe_trade(result), *_describe_step(estimator, result)]
    outlook += _describe_longest(estimator, found.longest)
    lines = [f"{name:<13}{text}" for name, text in _describe_run(estimator, found.planned, result)]
    lines += ["", *_table(estimator, found), ""]
    lines += [f"{name:<13}{text}" for name, text in outlook]
    lines += [f"note: {notice}" for notice in result["notices"]]
    return "\n".join([*lines, "", result["verdict"]])


def _describe_run(estimator: Estimator, estimate: Estimate, result: dict[str, Any]) -> Lines:
    blueprint, options, machine = estimator.blueprint, estimator.blueprint.options, estimator.machine
    tuning = "full tuning" if options.tuner_type == "full" else f"LoRA rank {options.lora_rank}"
    bits = f" on {options.quant_bits}-bit weights" if options.quant_bits else ""
    facts = {
        "model": f"{options.model} ({blueprint.source.config.model_type}), {options.torch_dtype}, {tuning}{bits}",
        "device": f"{blueprint.placement.device.type}, {machine.capacity / GIB:.1f} GiB ({machine.notes['device']})",
        "rows": f"{result['max_length']:,} tokens, batch size {options.per_device_train_batch_size}",
    }
    if result.get("largest_tree"):
        facts["rows"] += f"; memory is planned for {result['largest_tree']:,} tokens of rows that share a prefix"
    if result.get("sharing"):
        facts["sharing"] = result["sharing"]
    if (ranks := estimator.ranks) > 1:
        facts["ranks"] = (
            f"{ranks} = data {estimator.data_groups} x sequence {options.sequence_parallel_size} x tensor "
            f"{options.tp_size}; --shard {options.shard}"
        )
        if "layout" in result:
            facts["ranks"] += " (the recommended layout)"
    if blueprint.grid:
        facts["exchange"] = str(blueprint.grid.grid)
    facts |= describe_kernels(estimator)
    facts["length"] = describe_length(result["max_length"], options.sequence_parallel_size)
    if estimate.choice:
        facts["tile size"] = f"{estimate.choice.plan.tile_size} (the most tokens that a layer sees at once on a device)"
        facts["settings"] = describe_store(estimate)
    return list(facts.items())


def _table(estimator: Estimator, found: Findings) -> list[str]:
    machine, planned, least = estimator.machine, found.planned, found.least
    rows: list[tuple[str, float | None, float, str]] = []
    for name, text in _PARTS.items():
        if any(sizes := (least.parts.get(name, 0), planned.parts.get(name, 0))):
            rows.append((_LABELS.get(name, name), *sizes, text.format(basis=_basis(planned))))
    usable = f"total, of {machine.usable / GIB:.2f} usable: {machine.capacity / GIB:.2f} {machine.deductions('device')}"
    rows.append(("device", least.device, planned.device, usable))
    for name, there in (("host", machine.host), ("disk", machine.disk)):
        text = machine.notes[name]
        if name not in machine.unchecked:
            text = f"of {there / GIB:.2f} usable: {text}, {machine.deductions(name)}"
        if name == "disk" or machine.host:
            rows.append((name, getattr(least, name), getattr(planned, name), text))
    rows.append(("stock model", None, found.stock.device, f"{_basis(found.stock)}: {_STOCK}"))

    lines = [f"{'GiB per rank':<13}{'least':>9}{'planned':>9}"]
    for name, low, size, text in rows:
        lines.append(f"{name:<13}{'' if low is None else f'{low / GIB:,.2f}':>9}{size / GIB:>9,.2f}  {text}")
    return lines


def _basis(estimate: Estimate) -> str:
    return "upper bound" if estimate.is_bound else "traced"


def _describe_least(estimator: Estimator, found: Findings) -> Lines:
    planned, least, machine = found.planned, found.least, estimator.machine
    if not (least.choice and planned.choice) or least.disk > machine.disk or estimator.weights.host > machine.host:
        return []
    budget = f"--device_memory {gib_rounded_up(machine.whole('device', least.required)):.1f}GiB"
    lines = [
        ("least", f"the smallest device on which this run fits: {budget}"),
        ("", f"it would use tiles of {least.choice.plan.tile_size}; {describe_store(least)}"),
    ]
    if not planned.shortage and (gains := _gains(least, planned)):
        lines.append(
            (
                "planned",
                f"uses {(planned.device - least.device) / GIB:,.2f} GiB more, to run faster: {'; '.join(gains)}",
            )
        )
    return lines


def _gains(least: Estimate, planned: Estimate) -> list[str]:
    assert least.choice and planned.choice
    slow, fast = least.choice.plan, planned.choice.plan
    kept = planned.parts["store"] - least.parts["store"]
    gains = {
        f"tiles of {fast.tile_size}": fast.tile_size > slow.tile_size and planned.parts["tile"] > least.parts["tile"],
        "keys and values stay on the device": slow.stream_kv and not fast.stream_kv,
        f"{kept / GIB:,.2f} GiB less is offloaded": kept >= GIB / 100,
        "attention is not recomputed": fast.keep_attention and not slow.keep_attention,
        "fewer layers' inputs are made again": _reruns(fast) < _reruns(slow),
        f"{fast.keep_layers:.3g} layers are not recomputed": fast.keep_layers > slow.keep_layers,
        "freed memory is reused": "heap" in planned.parts,
    }
    return [text for text, holds in gains.items() if holds]


def _reruns(plan: CallPlan) -> float:
    return plan.limited.extra_passes if plan.limited else 0


def _describe_trade(result: dict[str, Any]) -> Lines:
    """Say what the plan pays for its memory: arithmetic, and writes to disk."""
    if "arithmetic" not in result:
        return []
    lines = []
    if result["arithmetic"] >= 1.005:
        lines.append(("arithmetic", f"{result['arithmetic']:.2f} times that with unlimited memory, by recomputing"))
    if others := result["trade"]:
        ways = (f"{x['keep_inputs']}: {x['saved_gib']:,.2f} GiB, {x['arithmetic']:.2f} times" for x in others)
        lines.append(("", f"saved activations and arithmetic with --keep_inputs {'; '.join(ways)}"))
    if result["step_written_gib"]:
        written = f"about {result['step_written_gib']:,.1f} GiB in each step"
        if "run_written_gib" in result:
            written += f", and {result['run_written_gib']:,.0f} GiB in the whole run"
        lines.append(("disk writes", f"{written}. A consumer SSD of 1 TB is rated for about 600 TB of writes"))
    return lines


def _describe_step(estimator: Estimator, result: dict[str, Any]) -> Lines:
    if "step_seconds" not in result:
        return []
    options, lines = estimator.blueprint.options, []
    if result["sent_gib"]:
        sent = f"{result['sent_gib']:.2f} GiB per rank in each step's forward and backward passes"
        if options.shard == "none":
            sent += f", and {estimator.weights.gradients / GIB:.2f} GiB of gradients are summed across ranks"
        lines.append(("sent", sent))
    noun = "pack" if options.packing else options.objective.row_noun
    batch = counted(min(options.per_device_train_batch_size, result["rows_per_step"]), noun)
    step = counted(result["rows_per_step"], noun)
    if estimator.data_groups > 1:
        step += f" over {estimator.data_groups} data-parallel groups"
    if result["computed_share"] < 1:
        step += f" (shared prefixes leave {percent(result['computed_share'])} of the tokens to compute)"
    times = f"about {_duration(result['call_seconds'])} for a batch of {batch}"
    lines.append(("time", f"{times}, {_duration(result['step_seconds'])} for a step of {step}"))
    lines.append(("", f"assuming that every {noun} is as long as the longest; {result['time_assumes']}"))
    if "run_seconds" in result:
        run = f"about {_duration(result['run_seconds'])} for {counted(result['steps'], 'step')}"
        lines.append(("whole run", f"{run}: estimated from the rows' real lengths, without validation and saving"))
    return lines


def _describe_longest(estimator: Estimator, longest: LongestRow) -> Lines:
    unchecked, scarce = [x for x in estimator.machine.unchecked if x != "device"], _RESOURCES[longest.scarce]
    if longest.scarce in unchecked:
        return [("longest row", f"not known, since {scarce} is not checked: set {FLAGS[longest.scarce]}")]
    if not longest.tokens:
        return [("longest row", f"none fits in {scarce}")]
    held = f"{longest.in_memory:,} tokens{' or more' if longest.in_memory >= LONGEST else ''}, limited by {scarce}"
    if longest.scarce in estimator.machine.unchecked:
        held += ", whose size is assumed"
    lines = [("longest row", held)]
    if longest.limited_by == "model":
        lines = [
            ("longest row", f"{longest.tokens:,} tokens, limited by the context length that the model is made for")
        ]
        lines.append(("", f"memory would hold {held}"))
    if unchecked and estimator.blueprint.options.offload != "none" and estimator.blueprint.options.is_tiled:
        flags = " and ".join(FLAGS[name] for name in unchecked)
        lines.append(("", f"this assumes no offloading to the {' or the '.join(unchecked)}: set {flags} to allow it"))
    return lines


def _duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"
