"""Works out from a checkpoint how its model was trained: the base model, quantisation, template and RoPE scaling."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from longspan.dataset.encode import Encoder
from longspan.dataset.given import with_system_text
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.identity import check_base
from longspan.models.placement import choose_placement
from longspan.models.quantise import require_bitsandbytes
from longspan.models.rope import dynamic_reach, way_to_fit
from longspan.objectives.base import encoder_for
from longspan.options.prompting import stored_view
from longspan.options.resolve import check_values, complete, unused_by
from longspan.options.schema import TrainOptions, WorkloadOptions
from longspan.runs.manifest import FORMAT_VERSION, find_damaged_weights
from longspan.runs.names import versions_in
from longspan.runs.stored import (
    NAME_A_CHECKPOINT,
    base_options,
    checkpoint_folder,
    read_checkpoint_json,
    trained_prompts,
)
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import user_path
from longspan.utils.notices import collected, notify


@dataclass(frozen=True)
class Trained:
    """Everything about a trained model except its weights, which `loaded.load` reads."""

    blueprint: Blueprint
    checkpoint: Path | None
    adapter: Path | None  # the same as `checkpoint` if that holds an adapter, or else None
    encoder: Encoder
    base_is_named: bool  # the user gave --model, which overrides the base model that the checkpoint names
    reads_preferences: bool = False  # whether the data to measure it on may be pairs, or replies marked good or bad

    @property
    def name(self) -> str:
        return str(self.adapter or self.blueprint.source.name)

    @property
    def limit(self) -> int | None:
        """The most tokens in a prompt and its reply together."""
        return self.blueprint.options.max_length

    def within(self, limit: int) -> "Trained":
        blueprint, encoder = _limited(self.blueprint, limit)
        return replace(self, blueprint=blueprint, encoder=encoder)

    @property
    def options(self) -> WorkloadOptions:
        """The blueprint's options plus the adapter, which the blueprint leaves out."""
        return self.blueprint.options.updated(adapters=self.adapter)

    def check_base(self) -> None:
        if self.adapter:
            check_base(self.blueprint.source, self.adapter, self.base_is_named)

    def count_seen(self, prompts: list[int]) -> int | None:
        """How many of `prompts` the model was trained on, or None if it has no record of them (an export has none)."""
        known = trained_prompts(self.adapter or Path(self.blueprint.source.name))
        return None if known is None else int(np.isin(prompts, known).sum())

    def set_stop_tokens(self, model: PreTrainedModel) -> None:
        """Make generation also stop at the tokens with which the chat template ends a reply."""
        given = model.generation_config.eos_token_id
        stops = list(given) if isinstance(given, list) else [given]
        stops += [getattr(self.blueprint.source.tokenizer, "eos_token_id", None), *self.encoder.stop_tokens()]
        model.generation_config.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None] or None


def find_trained(command: str, adapters: str | None, asked: TrainOptions) -> Trained:
    """Find the checkpoint or model to use, and its options. Flags set in `asked` override the checkpoint's."""
    given = with_system_text(asked).model_dump(exclude_unset=True)
    if not adapters and asked.model and _is_of_a_run(user_path(asked.model)):
        adapters = given.pop("model")
    if not (adapters or asked.model):
        raise Refused("No model was named. Add --adapters with a checkpoint, or --model with a hub id or a folder.")
    unused = unused_by(command, asked)
    given = {name: value for name, value in given.items() if name not in unused}
    with paths_checked():
        checkpoint = _checked(checkpoint_folder(adapters, "--adapters", asked.use_hf)) if adapters else None
        adapter = checkpoint if checkpoint and (checkpoint / "adapter_config.json").exists() else None
        saved = _saved_options(checkpoint, bool(adapter), given) if checkpoint else {}
        if checkpoint and not adapter and given.pop("model", None):
            notify(f"--model has no effect: {checkpoint} is a full model, not an adapter.")
        # `export` runs no forward pass, so it needs neither the tiled engine nor a GPU.
        engine, device_type = ({"engine": "stock"}, "cpu") if command == "export" else ({}, "auto")
        with collected():  # drop the notes, which would be about flags that the user did not type
            options = complete(check_values(saved | given | engine), needs_data=False)
        placement = choose_placement(options.torch_dtype, device_type=device_type)
        blueprint = make_blueprint(options.updated(adapters=adapter), placement, trains=False)
        blueprint, source = blueprint.with_options(adapters=None), blueprint.source
        blueprint = blueprint.with_options(**{x: y for x, y in stored_view(source.tokenizer).items() if x not in given})
        require_bitsandbytes(blueprint.options)
        limit = options.max_model_len or dynamic_reach(source.text) or blueprint.options.max_model_len
        limit = min(filter(None, [limit, options.max_length]), default=None)
        blueprint, encoder = _limited(blueprint, limit)
    return Trained(blueprint, checkpoint, adapter, encoder, "model" in given)


def _is_of_a_run(folder: Path) -> bool:
    with paths_checked():
        return (folder / "args.json").is_file() or (bool(versions_in(folder)) and not (folder / "config.json").exists())


def _limited(blueprint: Blueprint, limit: int | None) -> tuple[Blueprint, Encoder]:
    blueprint, source = blueprint.with_options(max_length=limit), blueprint.source
    encoder = encoder_for(source, blueprint.options, trains=False)
    encoder.way_to_fit = partial(way_to_fit, source.config, blueprint.options)
    return blueprint, encoder


def _checked(folder: Path) -> Path:
    if not any((folder / name).is_file() for name in ("adapter_config.json", "config.json")):
        problem = "is not a checkpoint" if folder.exists() else "does not exist"
        raise Refused(f"{folder} {problem}. {NAME_A_CHECKPOINT}.")
    if damage := find_damaged_weights(folder):
        raise Refused(f"Cannot use {folder}: {damage}. Copy it again, or use another checkpoint.")
    return folder


def _saved_options(checkpoint: Path, is_adapter: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The options to take from the checkpoint. The caller lets the `given` flags override them."""
    arguments = read_checkpoint_json(checkpoint / "args.json")
    if arguments.get("format_version", 0) > FORMAT_VERSION:
        raise Refused(f"{checkpoint} was written by longspan in a newer format. Upgrade longspan.")
    # Quantised weights depend on the dtype that they were rounded to first, so reuse the run's dtype.
    found = {"torch_dtype": arguments.get("torch_dtype")} if arguments.get("quant_bits") else {}
    if is_adapter:
        return found | {"use_hf": arguments.get("use_hf")} | base_options(checkpoint, given)
    # A full model's config.json records its RoPE scaling, but not that the run chose `--rope_scaling none`.
    if arguments.get("rope_scaling") == "none" and "rope_scaling" not in given:
        found |= {"rope_scaling": "none", "max_model_len": arguments.get("max_model_len")}
    return found | {"model": str(checkpoint)}
