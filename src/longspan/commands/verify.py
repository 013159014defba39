"""One rank's work in `longspan verify`. The main process also runs the stock model, and compares the results."""

import gc
import json
import math
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from longspan.batch.row import Row
from longspan.dataset.visuals.vision import KINDS
from longspan.engine.hf.recurrence import without_gpu_packages
from longspan.engine.hf.structure import sizes_of
from longspan.engine.hf.vision import placeholder_id
from longspan.engine.selfcheck.grad_diff import TOLERANCE, Distance, distance
from longspan.evaluation.gradients import stock_results, tiled_result
from longspan.evaluation.sample_images import after_prompt, image_prompt
from longspan.launch.world import World
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.placement import choose_placement
from longspan.models.quantise import require_bitsandbytes
from longspan.objectives.base import objective_for
from longspan.options.commands import VerifyOptions
from longspan.options.resolve import check_command_values, complete, unused_by
from longspan.options.schema import WorkloadOptions
from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import survey
from longspan.sizing.out_of_memory import explaining_out_of_memory, smaller_weights
from longspan.utils.devices import unfragmented
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import write_result
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal
from longspan.utils.text import counted

# Default row lengths, in tokens. A GPU needs the long one to test cuDNN, which long rows use: only tiles of 1,024
# tokens or more have blocks of the round sizes that cuDNN computes.
_SHORT, _LONG = 512, 4096
_TILES = 3.5
_SCORE_BYTES = 16  # bytes that eager attention holds for each attention score in its backward pass
# The least and the most tolerance in half precision. Between them, the engine's error against eager attention may be
# three times SDPA's error.
_BOUNDS = {torch.bfloat16: (0.03, 0.3), torch.float16: (0.005, 0.05)}


def run_job(given: dict[str, Any], world: World) -> dict[str, Any]:
    terminal = Terminal(quiet=not world.leads)
    with terminal.showing_notices(), TemporaryDirectory() as scratch:
        own, blueprint, length = _set_up(given, world, terminal)
        options, device = blueprint.options, blueprint.placement.device
        rows = _sample_rows(blueprint, length, Path(scratch), terminal)
        remedies = [
            "lower --length, because the stock model runs whole on one device",
            *smaller_weights(options),
            "verify a smaller model of the same family",
        ]
        plain_mixers = without_gpu_packages() if device.type == "cpu" else nullcontext()
        own_seed = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with explaining_out_of_memory(device, remedies), unfragmented(device), plain_mixers, own_seed:
            eager, sdpa = stock_results(blueprint, rows) if world.leads else (None, None)
            gc.collect()
            tiled = tiled_result(blueprint, rows, world)

    result: dict[str, Any] = {}
    if eager:
        ours, theirs = distance(tiled, eager), sdpa and distance(sdpa, eager)
        result = _judge(ours, theirs, blueprint.placement.dtype) | {"loss": eager.loss, "length": length}
        _report(terminal, result, {"longspan": ours, "stock SDPA": theirs}, blueprint)
        if own.json_file:
            write_result(own.json_file, [json.dumps(result, indent=2) + "\n"])
    return world.everyone.gather(result)[0]


def _set_up(given: dict[str, Any], world: World, terminal: Terminal) -> tuple[VerifyOptions, Blueprint, int]:
    own, asked = check_command_values(given, VerifyOptions)
    if asked.engine == "stock" or asked.resume_from_checkpoint:
        flag = "--engine stock" if asked.engine == "stock" else "--resume_from_checkpoint"
        raise Refused(f"`verify` compares the tiled engine with the stock model, on --model. Leave out {flag}.")
    unused = unused_by("verify", asked)
    options = WorkloadOptions(**asked.model_dump(exclude_unset=True, exclude=unused))
    options = complete(options, world.rank_info.ranks // options.ranks_per_row, needs_data=False)
    with paths_checked():
        blueprint = make_blueprint(options, choose_placement(options.torch_dtype, world.rank_info.ranks))
    options, text, ranks = blueprint.options, blueprint.source.text, options.sequence_parallel_size
    require_bitsandbytes(options)
    length = own.length or _usual_length(blueprint, world)
    if options.max_model_len and length > options.max_model_len:
        raise Refused(f"The model is made for {options.max_model_len} tokens. Lower --length.")
    if length < 4 * ranks:
        raise Refused(f"A row of {length} tokens is too short for several tiles. Set --length {4 * ranks} or more.")
    tile = math.ceil(length / _TILES / ranks)
    tile = tile if options.tile_size == "auto" else min(tile, options.tile_size)
    if (window := getattr(text, "sliding_window", None)) and window >= length:
        notify(
            "The test row fits within the model's sliding window, so the window is not tested. "
            f"Add --length {window + 512} to test it."
        )
    if blueprint.placement.device.type == "cuda" and length < _LONG:
        notify(
            f"A row of {length} tokens is too short to test cuDNN attention, which long rows may use. "
            f"Add --length {_LONG} to test it."
        )
    objective = objective_for(options).describe().get("objective")
    tiles, placement = math.ceil(length / tile / ranks), blueprint.placement
    terminal.say(
        f"{options.model}, {options.tuner_type}, {placement.dtype_name} on {placement.device}: {length:,} random tokens"
        f" in {counted(tiles, 'tile')} on {counted(world.rank_info.ranks, 'rank')}, without dropout"
        + (f", as a prompt with two replies ({objective})." if objective else ".")
    )
    return own, blueprint.with_options(tile_size=tile), length


def _sample_rows(blueprint: Blueprint, length: int, scratch: Path, terminal: Terminal) -> list[Row]:
    options, generator = blueprint.options, torch.Generator().manual_seed(blueprint.options.seed)
    ids = torch.randint(blueprint.source.text.vocab_size, (length,), generator=generator, device="cpu").int().numpy()
    if (prompt := image_prompt(blueprint, scratch)).visuals:
        terminal.say(f"Before them stands a prompt of {len(prompt.ids):,} tokens, with two random images.")
        ids[np.isin(ids, [placeholder_id(blueprint.source.config, kind) or 0 for kind in KINDS])] = 0
    return [after_prompt(prompt, row) for row in objective_for(options).sample_rows(ids)]


def _usual_length(blueprint: Blueprint, world: World) -> int:
    """The default --length: `_LONG` if the stock model with eager attention fits the first GPU, or else `_SHORT`."""
    options, device = blueprint.options, blueprint.placement.device
    length = min(_LONG, options.max_length or _LONG)
    if device.type != "cuda":
        return min(length, _SHORT)
    plain = blueprint.with_options(engine="stock", tp_size=1, shard="none", per_device_train_batch_size=1)
    machine = survey(options, device, world.rank_info.local_ranks, world.nccl_bytes)
    scores = _SCORE_BYTES * sizes_of(blueprint.source.config).heads * length**2
    copies = 2 if options.objective.compares else 1
    needed = Estimator(plain, machine).at(length * copies)
    fits = needed.device - needed.parts["optimizer"] + scores * copies <= machine.usable
    return length if world.everyone.gather(fits)[0] else min(length, _SHORT)


def _judge(ours: Distance, sdpa: Distance | None, dtype: torch.dtype) -> dict[str, Any]:
    if dtype in _BOUNDS:
        least, most = _BOUNDS[dtype]
        tolerance = min(max(least, 3 * sdpa.gradient), most) if sdpa else most / 2
        matches = max(ours.gradient, ours.loss, ours.worst / 3) <= tolerance and math.isfinite(ours.loss)
    else:
        tolerance, matches = TOLERANCE, ours.is_rounding
    errors = {"loss_error": ours.loss, "gradient_error": ours.gradient, "worst_tensor_error": ours.worst}
    errors |= {"sdpa_loss_error": sdpa.loss, "sdpa_gradient_error": sdpa.gradient} if sdpa else {}
    finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}  # JSON has no NaN
    return {"matches": matches, **finite, "worst_tensor": ours.where, "tolerance": tolerance}


def _report(
    terminal: Terminal, result: dict[str, Any], found: dict[str, Distance | None], blueprint: Blueprint
) -> None:
    rows = ([name, *(f"{x:.1e}" for x in each[:3])] for name, each in found.items() if each)
    terminal.table(["Distance from stock eager attention", "loss", "all gradients", "worst tensor"], rows)
    if result["matches"]:
        terminal.say(f"Match: within {result['tolerance']:.0e}, which allows for rounding.", "bold green")
        return
    remedy = "--attn_impl eager to rule out the kernel"
    if blueprint.placement.dtype in _BOUNDS:
        remedy = f"--torch_dtype float32 to rule out rounding, and {remedy}"
    terminal.say(
        f"Mismatch: the error is over {result['tolerance']:.0e}, and is largest in {result['worst_tensor']}. "
        f"Do not train with these settings. Try {remedy}.",
        "bold red",
    )
