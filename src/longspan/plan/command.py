"""`longspan plan`: what a run of `sft` would need, from the model's config.json and without its weights."""

import json
import os
import shlex
from typing import Any

from longspan.data.batches import largest_batch
from longspan.data.dataset import Data, load_data
from longspan.data.encode import Encoder
from longspan.data.given import with_rows_saved, with_system_text
from longspan.data.sharing.saving import Saving, describe_saving, shares
from longspan.devices import GIB
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.hf.support import check_model
from longspan.engine.selfcheck.parity import check_exact
from longspan.errors import Refused, paths_checked
from longspan.files import write_result
from longspan.launch.machines import check_sequence_size, read_machines
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.placement import choose_placement
from longspan.options.commands import PlanOptions
from longspan.options.resolve import check_command_values, complete
from longspan.options.schema import WorkloadOptions
from longspan.plan.advice import remedies
from longspan.plan.estimate import Estimate, Estimator
from longspan.plan.layouts import GPUS_EACH, recommend
from longspan.plan.machine import survey
from longspan.plan.reference import check_reference
from longspan.plan.report import render, verdict
from longspan.plan.timing import time_call
from longspan.text import printable

_ASSUMED_REPLY = 2048
_MOST_TOKENS = 2**36  # in a call; beyond it the sizes of traced tensors overflow


def plan(**given: Any) -> dict[str, Any]:
    """Print what `sft` would need with these options, and return what `--json` writes. `fits` may be False.

    Takes the options of `sft`, of which `dataset` may be left out, and `device` and `json`.
    """
    own, options, notices = check_command_values(with_rows_saved(given), PlanOptions)
    if options.resume_from_checkpoint == "auto":  # so that a job script's flags can be planned as they are
        options = options.updated(resume_from_checkpoint=None)
        notices.append("A plan does not read checkpoints: this one is for a fresh run.")
    if options.resume_from_checkpoint:
        raise Refused("A plan does not read checkpoints. Leave out --resume_from_checkpoint, and name --model.")
    if own.gpus and own.gpus > GPUS_EACH and own.gpus % GPUS_EACH:
        raise Refused(
            f"--gpus assumes machines of {GPUS_EACH}. For others, set NNODES and NPROC_PER_NODE and name a layout."
        )
    ranks, ranks_each = (own.gpus, min(own.gpus, GPUS_EACH)) if own.gpus else _ranks(options)
    check_sequence_size(options.sequence_parallel_size, ranks, options.tp_size)
    asked, groups = options, ranks // options.ranks_per_row
    options = complete(options, groups, needs_data=False)
    device = "cuda" if own.gpus and own.device == "auto" else own.device
    with paths_checked():
        blueprint = make_blueprint(
            options, choose_placement(options.torch_dtype, device_type=device), needs_weights=False
        )
        # `sft --engine stock` runs any model, but a plan has to trace it.
        check_model(blueprint.skeleton)
        check_exact(blueprint.skeleton)
        data = _data(blueprint, notices)
        length, tokens = _lengths(blueprint, data, notices)

    estimator = Estimator(blueprint, survey(blueprint.options, blueprint.placement.device, ranks_each), groups)
    if own.gpus:
        estimator, layout = recommend(estimator, asked, own.gpus, tokens)
    estimate, result = _with_sharing(estimator, data, length, tokens)
    notices += check_reference(estimator, length, tokens, needs_weights=False)
    flags = {name: value for name, value in given.items() if name not in ("device", "json", "gpus")}
    result["command"] = _command(flags)
    if own.gpus:
        machines = f"NPROC_PER_NODE={ranks_each}"
        if own.gpus > ranks_each:
            machines = f"NNODES={own.gpus // ranks_each} {machines}"
        result |= {"layout": layout, "command": f"{machines} {_command(flags | layout)}"}
    result |= {"notices": notices + blueprint.notices, "verdict": verdict(estimator, estimate, result)}
    print(printable(render(estimator, estimate, result, result["notices"])))
    if own.json_file:
        write_result(own.json_file, [json.dumps(result, indent=2) + "\n"])
    return result


def _ranks(options: WorkloadOptions) -> tuple[int, int]:
    """Of the job that `sft` would start, and on each of its machines. A GPU machine is taken to have 8 at most."""
    machines = read_machines(options.ranks_per_row)
    is_told = os.environ.get("NPROC_PER_NODE")
    return machines.ranks, machines.ranks_each if is_told else min(machines.ranks_each, GPUS_EACH)


def _data(blueprint: Blueprint, notices: list[str]) -> Data | None:
    if not blueprint.options.dataset:
        return None
    options, source = with_system_text(blueprint.options), blueprint.source
    data = load_data(
        options, Encoder(source.tokenizer, source.text.vocab_size, options, stop_tokens=source.stop_tokens)
    )
    notices += data.notices
    return data


def _lengths(blueprint: Blueprint, data: Data | None, notices: list[str]) -> tuple[int, int]:
    """The longest row, and the most tokens in one batch."""
    options, batch = blueprint.options, blueprint.options.per_device_train_batch_size
    length, tokens = options.max_length or 0, batch * (options.max_length or 0)
    if data:
        length, tokens = int(data.train.lengths.max()), largest_batch(data.train, batch, shares(options))
    elif options.is_paired:
        tokens += batch * (min(length, _ASSUMED_REPLY) if shares(options) else length)
        notices.append(f"Without data, a rejected reply is taken to have up to {_ASSUMED_REPLY:,} tokens.")
    if options.has_reference:
        notices.append("The times leave out one pass of the reference over the rows, which takes a third of an epoch.")
    if tokens > _MOST_TOKENS:
        raise Refused(f"A call of {tokens:,} tokens cannot be planned. Lower --max_length or the batch size.")
    if options.max_model_len and length > options.max_model_len:
        notices.append(f"The model is made for {options.max_model_len:,} tokens. Consider --rope_scaling yarn.")
    return length, tokens


def _with_sharing(estimator: Estimator, data: Data | None, length: int, tokens: int) -> tuple[Estimate, dict[str, Any]]:
    """Memory is that of the largest tree, and a step takes the share of its batches' time that is computed.

    A batch of pairs has each prompt once already.
    """
    options, config, said = estimator.blueprint.options, estimator.blueprint.source.text, None
    saving = Saving(1.0, 1.0, 0)
    if data:
        saving = estimator.saving(data, options.rows_per_step * estimator.data_groups)
        said = describe_saving(saving, options, steady_length(config), int(data.documents.lengths.max()))
    largest = max(tokens, saving.largest_call if shares(options) else 0)
    estimate = estimator.at(largest)
    result = _result(estimator, estimate, length, tokens) | saving.result(options)
    if "step_seconds" in result:
        for name in ("step_seconds", "sent_gib"):
            result[name] *= min(1, result["computed_share"] * (2 if options.is_paired else 1))
    return estimate, result | {"sharing": said, "largest_tree": largest if largest > tokens else None}


def _result(estimator: Estimator, estimate: Estimate, length: int, tokens: int) -> dict[str, Any]:
    options, choice, on_cpu = estimator.blueprint.options, estimate.choice, not estimator.machine.host
    fits = not estimate.shortage
    result: dict[str, Any] = {
        "fits": fits,
        "max_length": length,
        "device": estimator.blueprint.placement.device.type,
        "device_capacity_gib": estimator.machine.capacity / GIB,
        "device_gib": estimate.device / GIB,
        "host_gib": (estimate.device if on_cpu else estimate.host) / GIB,
        "disk_gib": estimate.disk / GIB,
        "device_parts_gib": {name: size / GIB for name, size in estimate.parts.items() if size},
        "baseline_device_gib": estimator.baseline(tokens) / GIB,
        "max_length_that_fits": max(estimator.longest(), length if fits else 0),
        "settings": {
            name: getattr(options, name)
            for name in ("engine", "torch_dtype", "sequence_parallel_size", "tp_size", "shard")
        },
        "remedies": [] if fits else remedies(estimator, tokens),
    }
    if choice:
        memory, chosen, timing = choice.memory, choice.plan, time_call(estimator, choice, tokens)
        result["settings"] |= {
            "tile_size": chosen.tile_size,
            "offload": "disk" if memory.disk else "cpu" if memory.host else "none",
            "keep_attention": chosen.keep_attention,
            "keep_layers": chosen.keep_layers,
            "stream_kv": chosen.stream_kv,
            "offload_weights": bool(estimator.weights.frozen_on_host),
        }
        calls = options.gradient_accumulation_steps or 1
        result |= {"call_seconds": timing.seconds, "step_seconds": calls * timing.seconds}
        result |= {"time_assumes": timing.assumptions, "sent_gib": calls * timing.sent / GIB}
    return result


def _command(given: dict[str, Any]) -> str:
    words = ["longspan", "rlhf" if given.get("rlhf_type") else "sft"]
    for name, value in ({"dataset": "train.jsonl"} | given).items():
        if value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{name}", *(json.dumps(x) if isinstance(x, dict | bool) else str(x) for x in values)]
    return shlex.join(words)
