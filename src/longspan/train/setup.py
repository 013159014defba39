"""All that a run decides and checks before its weights load. Cheap checks come first, and nothing is written."""

import os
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
from longspan.options.resolve import check_values, complete
from longspan.options.schema import SftOptions
from longspan.train.checkpoint import Checkpoint
from longspan.train.folder import choose_folder
from longspan.train.resume import check_same_run, find_checkpoint, with_saved_options


@dataclass(frozen=True)
class Setup:
    options: SftOptions  # with every `auto` and default resolved, and absolute paths
    notices: list[str]
    folder: Path
    resumed: Checkpoint | None
    source: Source
    placement: Placement
    tiling: tuple[Choice, TileChoice] | None  # None for the stock engine
    data: Data
    steps: Steps
    started: datetime  # when the run first began: the date that its chat template sees


def set_up(given: dict[str, Any]) -> Setup:
    options, notices = check_values(given)
    _check_one_process()
    resumed = find_checkpoint(options, notices)
    options = complete(with_saved_options(options, resumed) if resumed else options)
    folder = choose_folder(options, resumed)
    files = {name: [locate(file) for file in getattr(options, name)] for name in ("dataset", "val_dataset")}

    source = find_model(options)
    context = extend_context(source.config, options)
    placement = choose_placement(options.torch_dtype)
    rehearse(source, options, placement)
    tiling = _choose_tiling(source, options, placement) if options.engine == "tiled" else None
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

    started = resumed.started if resumed else datetime.now()
    data = load_data(options, Encoder(source.tokenizer, source.config.get_text_config().vocab_size, options, started))
    _check_positions(source, max(map(len, data.train + data.validation)), context.limit, notices)
    if resumed:
        check_same_run(options, data.fingerprint(), resumed, notices)
    steps = Steps(data.train, options)
    return Setup(options, notices + data.notices, folder, resumed, source, placement, tiling, data, steps, started)


def _check_one_process() -> None:
    """Under a launcher every process would train on all rows, and write to the same folder."""
    for name in ("WORLD_SIZE", "NPROC_PER_NODE", "NNODES"):
        if os.environ.get(name, "1") not in ("", "1"):
            raise Refused(f"{name} is {os.environ[name]}, but this version trains on one device. Start one process.")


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
