"""All that follows from the options and a model's configuration, before any weights or data are read."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedModel

from longspan.engine.hf.dequantising import quantise_parameters
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.hf.structure import sizes_of
from longspan.engine.offload.disk import is_in_memory, offload_folder
from longspan.models.build import build_on_meta, with_adapters_vocabulary
from longspan.models.classifier import with_head
from longspan.models.compact import describe_frozen_weights, held_formats
from longspan.models.placement import Placement
from longspan.models.quantise import settle_quantisation
from longspan.models.rope import extend_context
from longspan.models.runner import Runner, choose_runner
from longspan.models.source import Source, find_model
from longspan.options.schema import WorkloadOptions
from longspan.parallel.grid import GridChoice, choose_grid
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import notify


@dataclass(frozen=True)
class Blueprint:
    options: WorkloadOptions  # with the values that depend on the model filled in
    source: Source
    placement: Placement
    skeleton: PreTrainedModel  # the model with its adapters, on the meta device and not quantised
    grid: GridChoice | None  # None without sequence parallelism

    @property
    def runner(self) -> Runner:
        return choose_runner(self.options)

    def compact_skeleton(self) -> PreTrainedModel:
        """`skeleton` with the weights that longspan quantises itself (see `compact.py`) in their quantised form.

        Weights that transformers quantises are left unquantised.
        """
        if not (formats := held_formats(self.skeleton, self.source.config, self.options)):
            return self.skeleton
        quantise_parameters(model := copy.deepcopy(self.skeleton), formats)
        return model

    def with_options(self, **changes: object) -> "Blueprint":
        """A copy with changed options. The changes must not affect the model's structure or the grid."""
        return replace(self, options=self.options.updated(**changes))


def make_blueprint(
    options: WorkloadOptions,
    placement: Placement,
    trains: bool = True,
    needs_weights: bool = True,
    resumed: Path | None = None,
) -> Blueprint:
    """Find the model, fill in the options that depend on it, and build its skeleton, all without loading weights.

    If `trains` is false, the skeleton is frozen and has no adapters. `resumed` is the checkpoint being resumed.
    """
    source, asked_name, asked_revision = (
        find_model(options, needs_weights, resumed),
        options.model,
        options.model_revision,
    )
    source, of_head = with_head(source, options, trains)
    options = options.updated(**of_head)
    context = extend_context(source.config, options)
    batch = max(options.per_device_train_batch_size, options.per_device_eval_batch_size)
    most, joins = steady_length(source.text), options.packing or batch > 1
    if joins and most and (options.max_length or context.limit or 0) > most:
        raise Refused(
            f"Beyond {most} tokens this model's RoPE frequencies depend on the length, so the longest row of a pack "
            "or a batch would change how the other rows' positions are encoded. "
            f"Leave out --packing and use batches of 1, or set --max_length {most}."
        )
    folder = offload_folder(options.offload_dir)
    options = options.updated(
        **settle_quantisation(source.config, options),
        model=source.name,
        model_revision=source.revision,
        torch_dtype=placement.dtype_name,
        rope_scaling=context.rope,
        max_model_len=context.limit,
        max_length=options.max_length or context.limit,
        chat_template=_absolute(options.chat_template, builtin="plain"),
        dataset_cache_dir=_absolute(options.dataset_cache_dir),
        offload_dir=options.offload_dir and str(folder),
    )
    source = with_adapters_vocabulary(source, options, placement)
    skeleton = build_on_meta(source, options, placement, trains)
    grid = None
    if options.sequence_parallel_size > 1:
        heads = sizes_of(source.config).heads
        grid = choose_grid(options.sequence_parallel_mode, options.sequence_parallel_size, heads, options.tp_size)

    if asked_revision and not source.revision and user_path(asked_name).exists():
        notify("--model_revision has no effect on a folder, only on a hub id.")
    notify(*describe_frozen_weights(skeleton, source.config, options))
    if placement.device.type == "cpu":
        idle = {
            "--offload cpu": options.offload == "cpu",
            "--offload_weights": options.offload_weights,
            "--offload_optimizer": options.offload_optimizer,
            "--host_memory": options.host_memory,
        }
        notify(
            *(f"{flag} has no effect on a CPU, where everything is already in RAM." for flag, on in idle.items() if on)
        )
    if (options.offload_dir or options.offload == "disk") and is_in_memory(folder):
        notify(
            f"{folder} is itself in memory, so offloading there frees no RAM. Name a folder on a disk as --offload_dir."
        )
    return Blueprint(options, source, placement, skeleton, grid)


def _absolute(path: str | None, builtin: str | None = None) -> str | None:
    return path if path in (None, builtin) else str(user_path(str(path)).absolute())
