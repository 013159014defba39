"""`longspan plan`: estimate the memory and time of a training run from the model's config.json, without its weights."""

import json
import math
import os
from functools import partial
from typing import Any

from longspan.dataset.batches import Steps, largest_batch
from longspan.dataset.given import with_system_text
from longspan.dataset.load import Data, load_data
from longspan.dataset.sharing.order import (
    SETTLED,
    full_step_size,
    notify_too_few_updates,
    step_size,
    with_epochs,
    with_steps,
)
from longspan.dataset.sharing.saving import Saving, describe_saving, rules_for, shares
from longspan.engine.hf.embed_and_head import rope_class, steady_length
from longspan.engine.hf.support import check_model
from longspan.engine.planner.tower import VisualSizes
from longspan.engine.selfcheck.parity import check_exact
from longspan.launch.machines import check_sequence_size, read_machines
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.placement import choose_placement
from longspan.models.rope import check_positions, dynamic_reach, takes_any_length, takes_yarn
from longspan.models.tower import check_reads
from longspan.objectives.base import encoder_for, objective_for
from longspan.objectives.labels import with_classes
from longspan.options.commands import PlanOptions
from longspan.options.resolve import check_command_values, complete
from longspan.options.schema import WorkloadOptions
from longspan.sizing.advice import remedies
from longspan.sizing.estimate import Estimator
from longspan.sizing.layouts import recommend
from longspan.sizing.limits import least_need, longest_row
from longspan.sizing.machine import GPUS_EACH, nccl_allowance, notify_decimal_units, notify_overstated_memory, survey
from longspan.sizing.reference import check_reference
from longspan.sizing.report import Findings, describe_plan
from longspan.sizing.timing import Clock
from longspan.sizing.trade import other_trades
from longspan.sizing.verdict import PLACEHOLDER, command_line, launch_variables, verdict
from longspan.utils.cards import CARDS
from longspan.utils.devices import GIB
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import write_result
from longspan.utils.notices import held_back, notify
from longspan.utils.terminal import Terminal
from longspan.utils.text import printable

_ASSUMED_REPLY = 2048
# On a CPU, `sft` has run its kernels' self-checks before it measures its process. They load about 21 MiB of code.
_SFT_CHECKS = 32 * 2**20
_MOST_TOKENS = 2**36  # the most tokens in one call of the model. With more, the sizes of traced tensors overflow


def run(given: dict[str, Any]) -> dict[str, Any]:
    with Terminal(stderr=True).showing_notices(), held_back() as notices:  # the notes are part of the report
        own, estimator, found, result = _plan(given)
    result["notices"] = notices
    print(printable(describe_plan(estimator, found, result)))
    if own.json_file:
        write_result(own.json_file, [json.dumps(result, indent=2) + "\n"])
    return result


def _plan(given: dict[str, Any]) -> tuple[PlanOptions, Estimator, Findings, dict[str, Any]]:
    own, options = check_command_values(given, PlanOptions)
    if options.resume_from_checkpoint == "auto":  # so that a job script's flags can be planned as they are
        options = options.updated(resume_from_checkpoint=None)
        notify("`plan` does not read checkpoints, so this plan is for a fresh run.")
    if options.resume_from_checkpoint:
        raise Refused("A plan does not read checkpoints. Leave out --resume_from_checkpoint, and give --model.")
    if own.gpus and own.gpus > GPUS_EACH and own.gpus % GPUS_EACH:
        raise Refused(
            f"--gpus assumes machines of {GPUS_EACH} GPUs, so above {GPUS_EACH} it must be a multiple of {GPUS_EACH}. "
            "For other machines, leave it out, set NNODES and NPROC_PER_NODE, and give the layout yourself, "
            "for example with --sequence_parallel_size."
        )
    ranks, ranks_each = (own.gpus, min(own.gpus, GPUS_EACH)) if own.gpus else _ranks(options)
    check_sequence_size(options.sequence_parallel_size, ranks, options.tp_size)
    asked, groups = options, ranks // options.ranks_per_row
    options = complete(options, groups, needs_data=False)
    card = CARDS[own.gpu] if own.gpu else None
    if card and own.device == "cpu":
        raise Refused("--gpu plans for a GPU, but --device cpu plans for a CPU. Leave one of them out.")
    device = "cuda" if own.gpus and own.device == "auto" else own.device
    placement = choose_placement(options.torch_dtype, device_type=device, card=card)
    with paths_checked():
        blueprint = make_blueprint(with_classes(options), placement, needs_weights=False)
        # `sft --engine stock` runs any model, but a plan has to trace it.
        check_model(blueprint.skeleton)
        check_exact(blueprint.skeleton)
        data, blueprint = _data(blueprint, asked, groups)

    machine = survey(blueprint.options, placement.device, ranks_each, card=card)
    notify_overstated_memory(machine, placement.device)
    machine = machine.with_nccl(nccl_allowance(options, ranks))
    if machine.process:
        machine = machine._replace(process=machine.process + _SFT_CHECKS)
    is_fixed = bool(own.gpus or os.environ.get("NPROC_PER_NODE") or ranks > ranks_each)
    visuals = VisualSizes.of(data.visuals if data else ())
    estimator = Estimator(blueprint, machine, groups, has_fixed_ranks=is_fixed, visuals=visuals)
    length, tokens = _lengths(estimator, data)
    added = _rope_flags(blueprint, asked, length)
    notify_decimal_units(blueprint.options, placement.device)
    if own.gpus:
        estimator, layout = recommend(estimator, asked, own.gpus, tokens, data)
        added |= layout
    found, result = _assess(estimator, asked, data, length, tokens, _made_for(asked, blueprint))
    if found.planned.is_bound:
        notify(
            "This model cannot be traced, so the memory shown for its activations is an upper bound. "
            "The run may need far less."
        )
    check_reference(estimator, length, tokens, needs_weights=False)

    variables = launch_variables(ranks, ranks_each) if is_fixed else {}
    if own.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if ranks > ranks_each:
        notify(
            "Run the command on every machine. Set NODE_RANK to each machine's number, counting from 0, "
            "and MASTER_ADDR to the address of machine 0."
        )
    if not data:
        notify(
            f"In the command, {PLACEHOLDER} is a placeholder. "
            "Give --dataset to plan for your own rows and to estimate the time of the whole run."
        )
    result |= {"command": command_line(given | added, variables)} | ({"layout": layout} if own.gpus else {})
    return own, estimator, found, result | {"verdict": verdict(estimator, found.planned, result, data)}


def _ranks(options: WorkloadOptions) -> tuple[int, int]:
    """Return how many ranks `sft` would start: in total, and on each machine (at most 8 without NPROC_PER_NODE)."""
    machines = read_machines(options.ranks_per_row)
    is_told = os.environ.get("NPROC_PER_NODE")
    return machines.ranks, machines.ranks_each if is_told else min(machines.ranks_each, GPUS_EACH)


def _data(blueprint: Blueprint, asked: WorkloadOptions, groups: int) -> tuple[Data | None, Blueprint]:
    """Load the data, if any. Also return the blueprint with the defaults that depend on it, such as the step size."""
    if not blueprint.options.dataset:
        return None, blueprint
    options, source = with_system_text(blueprint.options), blueprint.source
    encoder = encoder_for(source, options)
    data = load_data(objective_for(options), encoder)
    check_reads(blueprint.skeleton, options, data.visuals)
    size, rules = step_size(data, options, asked, groups), rules_for(options, partial(rope_class, source.text))
    data, options = with_steps(data, with_epochs(data, options, asked, size), size, groups, rules)
    notify_too_few_updates(Steps(data.train, options, size), options)
    return data, blueprint.with_options(**{name: getattr(options, name) for name in SETTLED})


def _lengths(estimator: Estimator, data: Data | None) -> tuple[int, int]:
    """Return the tokens in the longest row, and the tokens in the largest batch."""
    options = estimator.blueprint.options
    length = options.max_length or 0
    tokens = estimator.call_tokens(length, _ASSUMED_REPLY)
    if data:
        length = int(data.train.lengths.max())
        tokens = largest_batch(data.train, options.per_device_train_batch_size, shares(options))
    elif not length:
        raise Refused("This model has no length limit of its own to plan for. Give --max_length or --dataset.")
    elif options.objective.replies > 1:
        notify(f"Without data, a rejected reply is assumed to have up to {_ASSUMED_REPLY:,} tokens.")
    if options.objective.samples:
        length += 0 if data else options.max_completion_length
        notify(
            "The plan is for training on replies of the greatest length. Its times leave out sampling, and any pass of "
            "a reference or a teacher. Sampling reuses the memory of training for one copy of the prompt's KV cache."
        )
    if options.objective.needs_reference:
        notify(
            "The times leave out the reference model's one pass over the rows, which takes about a third of an epoch."
        )
    if tokens > _MOST_TOKENS:
        raise Refused(f"A batch of {tokens:,} tokens is too large to plan. Lower --max_length or the batch size.")
    return length, tokens


def _rope_flags(blueprint: Blueprint, asked: WorkloadOptions, length: int) -> dict[str, Any]:
    """Return the --rope_scaling that rows of this `length` need, if any. It changes neither memory nor time."""
    config = blueprint.source.config
    limit = max(blueprint.options.max_model_len or 0, dynamic_reach(blueprint.source.text) or 0)
    if not limit or length <= limit:
        return {}
    if asked.max_model_len or blueprint.options.rope_scaling or not takes_any_length(config):
        check_positions(config, length, blueprint.options)  # adding a flag cannot help, so this refuses the length
    scaling = "yarn" if takes_yarn(config) else "none"
    larger = (
        ""
        if scaling == "yarn"
        else " To stretch its positions further, give --rope_scaling as JSON with a larger factor."
    )
    notify(f"The model is made for {limit:,} tokens, so the command has --rope_scaling {scaling}.{larger}")
    return {"rope_scaling": scaling}


def _made_for(asked: WorkloadOptions, blueprint: Blueprint) -> int | None:
    """Return the largest --max_length that the model allows, or None if there is no limit.

    There is none when --rope_scaling has no fixed factor, because it then stretches to any --max_length.
    """
    rope = asked.rope_scaling
    follows = rope and not asked.max_model_len and (isinstance(rope, str) or "factor" not in rope)
    return None if follows else blueprint.options.max_model_len


def _assess(
    estimator: Estimator, asked: WorkloadOptions, data: Data | None, length: int, tokens: int, made_for: int | None
) -> tuple[Findings, dict[str, Any]]:
    """Estimate memory and time, and return the findings for the report together with the JSON result.

    With shared prefixes, memory is planned for the largest prefix tree, and a step's time is scaled by the share of its
    tokens that are computed. A batch of pairs already counts each prompt only once.
    """
    options, config, said = estimator.blueprint.options, estimator.blueprint.source.text, None
    saving, rows = Saving(1.0, 1.0, 0), full_step_size(options, estimator.data_groups)
    steps = None
    if data:
        steps = Steps(data.train, options, rows := step_size(data, options, asked, estimator.data_groups))
        saving = estimator.saving(data, rows)
        said = describe_saving(saving, options, steady_length(config), int(data.documents.lengths.max()))
        rows = min(rows, len(data.train))
    largest = max(tokens, saving.largest_call if shares(options) else 0)
    planned = estimator.at(largest)
    is_sure = not (planned.shortage or estimator.unchecked_needs(planned))
    longest = longest_row(estimator, made_for, length if is_sure else 0, math.inf if data else _ASSUMED_REPLY)
    peaks = [planned, least_need(estimator, largest), estimator.stock(tokens)]
    if (steps.total if steps else options.max_steps) == 1 and not planned.shortage:
        peaks = list(map(estimator.of_one_step, peaks))
    found = Findings(peaks[0], peaks[1], peaks[2], longest)
    result = _result(estimator, found, length, tokens) | saving.result(options)
    if steps:
        result["steps"] = steps.total
    if planned.choice:
        clock = Clock(estimator, planned.choice, largest)
        timing, share = clock.call(tokens), min(1, result["computed_share"] * options.objective.replies)
        computed = share * math.ceil(rows / estimator.data_groups / options.per_device_train_batch_size)
        result |= {"call_seconds": timing.seconds, "step_seconds": computed * timing.seconds + clock.update}
        result |= {"time_assumes": clock.assumptions(), "sent_gib": computed * timing.sent / GIB}
        result |= {"arithmetic": clock.arithmetic, "trade": other_trades(clock)}
        result["step_written_gib"] = estimator.ranks * computed * clock.written(tokens) / GIB
        if data and steps:
            result["run_seconds"] = clock.run(data, steps, share)
            result["run_written_gib"] = clock.written_in_run(data, steps, share) / GIB
    result |= {"rows_per_step": rows, "sharing": said, "largest_tree": largest if largest > tokens else None}
    return found, result


def _result(estimator: Estimator, found: Findings, length: int, tokens: int) -> dict[str, Any]:
    options, estimate, on_cpu = estimator.blueprint.options, found.planned, not estimator.machine.host
    fits = not estimate.shortage
    result: dict[str, Any] = {
        "fits": fits,
        "unchecked": list(estimator.machine.unchecked),
        "memory_basis": "bound" if estimate.is_bound else "traced",
        "max_length": length,
        "shard_len": math.ceil(length / options.sequence_parallel_size),
        "device": estimator.blueprint.placement.device.type,
        "device_capacity_gib": estimator.machine.capacity / GIB,
        "nccl_gib": estimator.machine.nccl / GIB,
        "device_gib": estimate.device / GIB,
        "least_device_gib": found.least.device / GIB,
        "least_device_memory_gib": estimator.machine.whole("device", found.least.required) / GIB,
        "host_gib": (estimate.device if on_cpu else estimate.host) / GIB,
        "disk_gib": estimate.disk / GIB,
        "device_parts_gib": {name: size / GIB for name, size in estimate.parts.items() if size},
        "baseline_device_gib": found.stock.device / GIB,
        "max_length_that_fits": found.longest.tokens,
        "longest_limited_by": found.longest.limited_by,
        "settings": {
            name: getattr(options, name)
            for name in ("engine", "torch_dtype", "sequence_parallel_size", "tp_size", "shard")
        },
        "remedies": [] if fits else remedies(estimator, tokens),
    }
    if estimate.choice:
        memory, chosen = estimate.choice.memory, estimate.choice.plan
        result["settings"] |= {
            "tile_size": chosen.tile_size,
            "offload": "disk" if memory.disk else "cpu" if memory.host else "none",
            "keep_attention": chosen.keep_attention,
            "keep_layers": chosen.keep_layers,
            "keep_inputs": chosen.schedule(estimator.blueprint.source.text.num_hidden_layers).most_inputs,
            "stream_kv": chosen.stream_kv,
            "offload_weights": bool(estimator.weights.frozen_on_host),
        }
    return result
