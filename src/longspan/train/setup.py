"""All that a run decides and checks before its weights load. Cheap checks come first, and nothing is written."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from longspan.attention.select import Choice, Heads, choose_kernel
from longspan.data.batches import Steps
from longspan.data.dataset import Data, load_data, locate
from longspan.data.encode import Encoder
from longspan.engine.settings import TileChoice, auto_tile_size, head_size
from longspan.errors import Refused
from longspan.models.build import rehearse
from longspan.models.placement import Placement, choose_placement
from longspan.models.rope import extend_context
from longspan.models.source import Source, find_model
from longspan.options.resolve import ROWS_PER_STEP, check_values, complete
from longspan.options.schema import SftOptions
from longspan.parallel.grid import GridChoice, choose_grid
from longspan.parallel.machines import check_sequence_size
from longspan.parallel.world import World
from longspan.text import counted
from longspan.train.checkpoint import Checkpoint
from longspan.train.folder import choose_folder
from longspan.train.resume import check_same_run, find_checkpoint, with_saved_options

_PATHS = {"model", "dataset", "val_dataset", "chat_template", "resume_from_checkpoint"}


@dataclass(frozen=True)
class Setup:
    options: SftOptions  # with every `auto` and default resolved, and absolute paths
    notices: list[str]
    folder: Path
    resumed: Checkpoint | None
    source: Source
    placement: Placement
    tiling: tuple[Choice, TileChoice] | None  # None for the stock engine
    grid: GridChoice | None  # None without sequence parallelism
    data: Data
    fingerprint: str  # of the training rows
    steps: Steps
    started: datetime  # when the run first began: the date that its chat template sees


def set_up(given: dict[str, Any], world: World | None = None) -> Setup:
    """Every rank reads the files for itself. Only the leader looks at the output folder."""
    world = world or World()
    asked, notices = check_values(given)
    resumed = find_checkpoint(asked, notices)
    options = with_saved_options(asked, resumed) if resumed else asked
    check_sequence_size(options.sequence_parallel_size, world.seat.ranks)
    data_groups = world.seat.ranks // options.sequence_parallel_size
    options = complete(options, data_groups, resumed.rows_per_step if resumed else ROWS_PER_STEP)
    keeps_step = asked.gradient_accumulation_steps is None
    rows_per_step = resumed.rows_per_step if resumed and keeps_step else options.rows_per_step * data_groups
    folder = choose_folder(options, resumed) if world.leads else Path()
    folder, started = world.everyone.gather((folder, resumed.started if resumed else datetime.now()))[0]
    files = {name: [locate(file) for file in getattr(options, name)] for name in ("dataset", "val_dataset")}

    source = find_model(options)
    context = extend_context(source.config, options)
    placement = choose_placement(options.torch_dtype, world.seat.ranks)
    rehearse(source, options, placement)
    tiling = _choose_tiling(source, options, placement) if options.engine == "tiled" else None
    grid = None
    if options.sequence_parallel_size > 1:
        heads = source.config.num_attention_heads
        grid = choose_grid(options.sequence_parallel_mode, options.sequence_parallel_size, heads)
    options = options.model_copy(
        update={
            **files,
            "model": source.name,
            "torch_dtype": placement.dtype_name,
            "rope_scaling": context.rope,
            "max_model_len": context.limit,
            "max_length": options.max_length or context.limit,
            "chat_template": options.chat_template and str(Path(options.chat_template).expanduser().absolute()),
            "tile_size": tiling[1].size if tiling else options.tile_size,
            "output_dir": str(folder),
        }
    )

    data = load_data(options, Encoder(source.tokenizer, source.config.get_text_config().vocab_size, options, started))
    _check_positions(source, max(map(len, data.train + data.validation)), context.limit, notices)
    fingerprint = data.fingerprint()
    if resumed:
        check_same_run(options, rows_per_step, fingerprint, resumed, notices)
    _check_same_job(world, options, data, fingerprint, resumed)
    steps = Steps(data.train, options, rows_per_step)
    if (busy := min(steps.size, len(data.train))) < data_groups:
        notices.append(
            f"A step has {counted(busy, 'row')} for {data_groups} data-parallel groups, so some ranks stay idle. "
            "Raise --sequence_parallel_size."
        )
    notices += data.notices
    return Setup(options, notices, folder, resumed, source, placement, tiling, grid, data, fingerprint, steps, started)


def _check_same_job(
    world: World, options: SftOptions, data: Data, fingerprint: str, resumed: Checkpoint | None
) -> None:
    """Each machine has its own command line and its own files, whose paths may differ."""
    own = {f"--{name}": value for name, value in options.model_dump(exclude=_PATHS).items()}
    own["the step to resume from"] = resumed.step if resumed else 0
    own["the training rows' hash"] = fingerprint[:12]
    own["the validation rows' hash"] = Data(data.validation, [], []).fingerprint()[:12]
    first, *others = world.everyone.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise Refused(
                    f"The ranks differ in {name}: {value} on rank 0, {theirs.get(name)} on rank {rank}. "
                    "Give every machine the same flags, data and checkpoints."
                )


def _choose_tiling(source: Source, options: SftOptions, placement: Placement) -> tuple[Choice, TileChoice]:
    config = source.config
    heads = Heads(
        placement.device, placement.dtype, config.num_attention_heads, config.num_key_value_heads, head_size(config)
    )
    tile = (
        auto_tile_size(placement.device)
        if options.tile_size == "auto"
        else TileChoice(options.tile_size, "set by tile_size")
    )
    return choose_kernel(options.attn_impl, heads), tile


def _check_positions(source: Source, longest: int, limit: int | None, notices: list[str]) -> None:
    if limit and longest > limit:
        found = f"The longest row has {longest} tokens, and the model is made for {limit}."
        if not getattr(source.config, "rope_parameters", None):
            raise Refused(f"{found} Its positions cannot be extended: set --max_length {limit}.")
        notices.append(f"{found} Consider --rope_scaling yarn.")
