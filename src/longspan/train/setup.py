"""Everything that a run decides and checks before its weights load. Cheap checks come first. Nothing is written."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from longspan.attention.check import Heads
from longspan.attention.plain import PlainKernel
from longspan.attention.select import KernelChoice, choose_kernel
from longspan.dataset.batches import Steps, largest_batch
from longspan.dataset.encode import Encoder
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
from longspan.dataset.sharing.saving import Saving, find_saving, rules_for, shares
from longspan.dataset.sources.find import locate
from longspan.engine.fused.checking import FusedChoice
from longspan.engine.fused.experts_check import choose_experts
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.fused.sparse_check import choose_sparse
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.hf.structure import sizes_of
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.tower import VisualSizes
from longspan.launch.machines import check_sequence_size
from longspan.launch.world import World
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.placement import Placement, choose_placement
from longspan.models.quantise import require_bitsandbytes
from longspan.models.rope import check_positions, takes_any_length
from longspan.models.runner import engine_config
from longspan.models.source import Source
from longspan.models.tower import check_reads
from longspan.objectives.base import encoder_for, objective_for
from longspan.objectives.labels import with_classes
from longspan.options.adapter import with_chosen_adapters
from longspan.options.idle import notify_idle
from longspan.options.objectives import REFERENCE_FLAGS, idle_objective_options
from longspan.options.prompting import Prompting, store_view
from longspan.options.resolve import check_values, complete
from longspan.options.schema import ROWS_PER_STEP, TrainOptions
from longspan.parallel.exchange import heads_on_rank
from longspan.parallel.grid import Grid, GridChoice
from longspan.parallel.layout import Layout
from longspan.sizing.advice import remedies
from longspan.sizing.estimate import Estimate, Estimator
from longspan.sizing.machine import notify_decimal_units, notify_overstated_memory, survey
from longspan.sizing.reference import check_reference
from longspan.sizing.verdict import refusal
from longspan.train.cadence import Cadence, check_metric
from longspan.train.checkpoints.checkpoint import Checkpoint
from longspan.train.checkpoints.folder import choose_folder
from longspan.train.checkpoints.resume import (
    check_same_run,
    find_checkpoint,
    restart_warning,
    validation_facts,
    with_saved_options,
)
from longspan.train.checkpoints.space import check_space
from longspan.train.optim.schedule import check_schedule
from longspan.train.reporting.trackers import check_trackers
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.text import counted

_LOCAL = {
    *(*REFERENCE_FLAGS, "adapters"),
    *("model", "model_revision", "dataset", "val_dataset", "chat_template", "resume_from_checkpoint"),
    *("offload_dir", "device_memory", "host_memory", "dataset_cache_dir", "dataset_num_proc", "media_dir"),
    *("teacher_model", "reward_model", "reward_funcs", "external_plugins"),
}


class Tiling(NamedTuple):
    kernel: KernelChoice
    estimator: Estimator
    largest: Estimate  # the largest batch's memory; only an upper bound if the batch easily fits
    liger: FusedChoice = FusedChoice(False, "")

    @property
    def has_heap(self) -> bool:
        return "heap" in self.largest.parts


@dataclass(frozen=True)
class Setup:
    options: TrainOptions  # paths are absolute; `auto` remains only where the engine chooses for each call
    folder: Path
    resumed: Checkpoint | None
    source: Source
    encoder: Encoder
    placement: Placement
    tiling: Tiling | None  # None for the stock engine
    grid: GridChoice | None  # None without sequence parallelism
    data: Data
    fingerprint: str  # a hash of the training rows
    steps: Steps
    started: datetime  # when the run first began; the chat template uses this as today's date
    parameters: tuple[int, int]  # the number of trainable parameters, and of all parameters
    layout: Layout = field(default_factory=Layout)
    restart_warning: str | None = None
    saving: Saving = Saving(1.0, 1.0, 0)  # noqa: RUF009
    blueprint: Blueprint | None = None
    validation: dict[str, Any] = field(default_factory=dict)  # what checkpoints record about the validation
    base_is_named: bool = False  # the user gave --model, which overrides the base model that the adapter names
    prompting: Prompting = Prompting(None)  # noqa: RUF009


def set_up(given: dict[str, Any], world: World | None = None, command: str | None = None) -> Setup:
    """Check the flags, load the data and plan the run.

    Every rank reads the model's files and the data for itself. Only the main process looks at the output folder.
    """
    world = world or World()
    asked = check_values(given, command)
    asked = with_system_text(asked)
    other_models = asked.model_fields_set & {*REFERENCE_FLAGS, "teacher_model", "reward_model"}
    asked = asked.updated(**{flag: _absolute(getattr(asked, flag)) for flag in other_models})
    resumed = find_checkpoint(asked, world)
    asked = with_chosen_adapters(asked, ["ref_adapters"] if resumed else ["adapters", "ref_adapters"])
    options = with_saved_options(asked, resumed) if resumed else asked
    if resumed:
        idle = [(True, ("adapters",), "when resuming, because the checkpoint has its own adapter")]
        notify_idle(asked, [*idle, *idle_objective_options(dict(options))])
    if world.leads:
        check_trackers(options)
    check_sequence_size(options.sequence_parallel_size, world.rank_info.ranks, options.tp_size)
    data_groups = world.rank_info.ranks // options.ranks_per_row
    if asked.shard != "none" and world.rank_info.ranks == options.tp_size:
        notify("--shard has no effect: there are no other ranks to shard over. Set NPROC_PER_NODE to start more.")
    options = complete(options, data_groups, resumed.rows_per_step if resumed else ROWS_PER_STEP)
    folder = choose_folder(options, resumed) if world.leads else Path()
    folder, started = world.everyone.gather((folder, resumed.started if resumed else datetime.now()))[0]
    files = {name: [locate(file) for file in getattr(options, name)] for name in ("dataset", "val_dataset")}
    media = {"media_dir": str(user_path(options.media_dir).absolute())} if options.media_dir else {}
    files |= {
        name: list(map(_with_absolute_file, getattr(options, name)))
        for name in ("reward_funcs", "external_plugins")
        if getattr(options, name)
    }

    options = options if resumed else with_classes(options)
    placement = choose_placement(options.torch_dtype, world.rank_info.ranks)
    blueprint = make_blueprint(options, placement, resumed=resumed.folder if resumed else None)
    source = blueprint.source
    options = options.updated(**blueprint.options.given | files | media | {"output_dir": str(folder)})
    require_bitsandbytes(options)
    layout = world.lay_out(options.sequence_parallel_size, placement.device, options.tp_size, options.shard != "none")
    kernels = _choose_kernels(blueprint, layout) if blueprint.options.is_tiled else None

    encoder = encoder_for(source, options, started)
    data = load_data(objective_for(options), encoder, quiet=not world.leads, resumes=bool(resumed))
    check_reads(blueprint.skeleton, options, data.visuals)
    if source.tokenizer is not None:  # checkpoints save the tokenizer, and so these prompt settings
        prompting = Prompting.of(source.tokenizer).after(options)
        template = encoder.template_with_images if data.visuals else prompting.template
        prompting._replace(template=template).store(source.tokenizer)
        store_view(source.tokenizer, options if data.visuals else None)
    options = options.updated(system=encoder.prompting.system, enable_thinking=encoder.prompting.enable_thinking)
    if resumed:
        keeps_step = asked.gradient_accumulation_steps is None
        rows_per_step = resumed.rows_per_step if keeps_step else full_step_size(options, data_groups, True)
    else:
        rows_per_step = step_size(data, options, asked, data_groups)
        options = with_epochs(data, options, asked, rows_per_step)
    rules = rules_for(options, partial(rope_class, source.text))
    data, options = with_steps(data, options, rows_per_step, data_groups, rules)
    blueprint = blueprint.with_options(**{name: getattr(options, name) for name in SETTLED})
    measured = [data.documents] if options.packing else [data.train, data.validation]
    longest = int(max(rows.lengths.max(initial=0) for rows in measured))
    for rows in (data.train, data.validation):
        objective_for(options).check_rows(rows, source.text)
    fingerprint = data.fingerprint()
    if not (resumed and fingerprint == resumed.data_fingerprint and takes_any_length(source.config)):
        check_positions(source.config, longest, options)
    if resumed:
        check_same_run(options, rows_per_step, fingerprint, resumed)
    _check_same_job(world, options, data, fingerprint, resumed)
    steps = Steps(data.train, options, rows_per_step)
    check_schedule(options, steps.total)
    if not resumed:
        notify_too_few_updates(steps, options)
    validation = validation_facts(options, data, resumed)
    check_metric(options, data)
    if (busy := min(steps.size, len(data.train))) < data_groups:
        notify(
            f"A step has {counted(busy, 'row')} for {data_groups} data-parallel groups, so some ranks stay idle. "
            "Raise --sequence_parallel_size."
        )
    tiling = None
    if kernels:
        # By now NCCL and the kernels have taken what they need outside PyTorch's allocator.
        machine = survey(options, placement.device, world.rank_info.local_ranks, world.nccl_bytes)
        notify_overstated_memory(machine, placement.device)
        notify_decimal_units(options, placement.device)
        estimator = Estimator(
            blueprint, machine, data_groups, Planner(world.heartbeat.beat), visuals=VisualSizes.of(data.visuals)
        )
        saving = estimator.saving(data, rows_per_step)
        largest = _check_fit(estimator, data, saving.largest_call if shares(options) else 0)
        if not resumed:  # a resumed run may have every score cached, and not load the reference model
            tokens = largest_batch(data.train, options.per_device_train_batch_size, shares(options))
            check_reference(estimator, longest, tokens)
        tiling = Tiling(kernels[0], estimator, largest, kernels[1])
    else:
        saving = find_saving(data, options, rows_per_step, data_groups, rules_for(options))
    counts = blueprint.skeleton.num_parameters(only_trainable=True), blueprint.skeleton.num_parameters()
    if world.leads and (steps_left := steps.total - (resumed.step if resumed else 0)) > 0:
        saves = math.ceil(steps_left / Cadence(options, steps.per_epoch, steps.total).save_interval)
        check_space(folder, options, counts, saves)
    return Setup(
        options=options,
        folder=folder,
        resumed=resumed,
        source=source,
        encoder=encoder,
        placement=placement,
        tiling=tiling,
        grid=blueprint.grid,
        data=data,
        fingerprint=fingerprint,
        steps=steps,
        started=started,
        parameters=counts,
        layout=layout,
        restart_warning=restart_warning(asked, resumed),
        saving=saving,
        blueprint=blueprint,
        validation=validation,
        base_is_named=bool(asked.model),
        prompting=encoder.prompting,
    )


def _check_fit(estimator: Estimator, data: Data, largest_tree: int) -> Estimate:
    options = estimator.blueprint.options
    tokens = max(largest_batch(data.train, options.per_device_train_batch_size, shares(options)), largest_tree)
    estimate = estimator.at(tokens, exact=False)  # a quick upper bound, which may exceed the true need
    if estimate.shortage or (estimator.wants_heap(estimate.choice) and "heap" not in estimate.parts):
        estimate = estimator.at(tokens)
    if estimate.shortage:
        message = refusal(estimator, estimate, remedies(estimator, tokens), estimator.longest(), data)
        raise Refused(
            f"{message} To try anyway, set --device_memory higher than the real size. "
            "`longspan plan` shows what uses the memory."
        )
    with torch.no_grad():
        tokens = largest_batch(data.validation, options.per_device_eval_batch_size, shares(options))
        if tokens and (other := estimator.at(tokens, exact=False)).shortage:
            raise Refused(
                f"A validation batch needs {estimator.describe_shortage(other)}. "
                "Lower --per_device_eval_batch_size, or leave out the longest validation rows."
            )
    return estimate


def _check_same_job(
    world: World, options: TrainOptions, data: Data, fingerprint: str, resumed: Checkpoint | None
) -> None:
    """Refuse to run if the ranks differ in their flags, their data or the step to resume from.

    Each machine has its own command line and files. Flags in `_LOCAL`, such as paths, may differ between machines.
    """
    own = {f"--{name}": value for name, value in options.model_dump(exclude=_LOCAL).items()}
    own["the step to resume from"] = resumed.step if resumed else 0
    own["the training rows' hash"] = fingerprint[:12]
    own["the validation rows' hash"] = data.validation.fingerprint()[:12]
    first, *others = world.everyone.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise Refused(
                    f"The ranks differ in {name}: {value} on rank 0, {theirs.get(name)} on rank {rank}. "
                    "Give every machine the same flags, data and checkpoints."
                )


def _choose_kernels(blueprint: Blueprint, layout: Layout) -> tuple[KernelChoice, FusedChoice]:
    """Choose the attention kernel for this rank's heads, and whether to use Liger's kernels.

    The other fused kernels are checked here too. Those results are cached, not returned.
    """
    options, config, (device, _, dtype, _) = blueprint.options, blueprint.source.config, blueprint.placement
    liger = choose_liger(engine_config(options).use_liger_kernel, config, device, dtype)
    choose_fla(blueprint.skeleton, device, dtype, options.sequence_parallel_size)
    choose_sparse(blueprint.source.text, options.attn_impl, device, dtype)
    choose_experts(blueprint.skeleton, device, dtype)
    if getattr(blueprint.source.text, "attn_logit_softcapping", None):
        return KernelChoice(PlainKernel(), "no fused kernel has this model's soft-cap"), liger
    sizes, grid = sizes_of(config), blueprint.grid.grid if blueprint.grid else Grid()
    counts = heads_on_rank(
        grid, layout.sequence.rank, sizes.heads // options.tp_size, sizes.kv_heads // options.tp_size
    )
    return choose_kernel(options.attn_impl, Heads(device, dtype, *counts, sizes.head)), liger


def _absolute(name: str | None) -> str | None:
    """A hub id stays as it is."""
    return str(user_path(name).absolute()) if name and user_path(name).exists() else name


def _with_absolute_file(name: str) -> str:
    """Make the path of "FILE.py" or "FILE.py:function" absolute, so that the run resumes from any folder."""
    file, ending, function = name.rpartition(".py")
    return f"{_absolute(file + ending)}{function}" if ending else name
