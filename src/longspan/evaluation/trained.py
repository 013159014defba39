"""From a checkpoint to the model as it was trained: its base, quantisation, template and RoPE scaling."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError
from transformers import PreTrainedModel

from longspan.dataset.encode import Encoder
from longspan.dataset.given import with_system_text
from longspan.engine.hf.dequantising import adapting
from longspan.models.blueprint import Blueprint, make_blueprint
from longspan.models.build import load_weights
from longspan.models.identity import find_change, weights_hash
from longspan.models.placement import choose_placement
from longspan.models.quantise import ready_for_training, require_bitsandbytes
from longspan.models.rope import dynamic_reach
from longspan.options.resolve import check_values, complete, unused_by
from longspan.options.schema import SftOptions
from longspan.runs.best import choose_checkpoint
from longspan.runs.manifest import FORMAT_VERSION, find_damaged_weights
from longspan.runs.names import STATE, versions_in
from longspan.runs.stored import NAME_A_CHECKPOINT, had_quantised_experts, read_checkpoint_json
from longspan.utils.errors import Refused, first_line, paths_checked
from longspan.utils.files import user_path

# Never trust_remote_code: a folder from someone else must not be able to switch it on.
_OF_ADAPTERS = ("model", "use_hf", "rope_scaling", "quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True)
class Trained:
    """All but the weights."""

    blueprint: Blueprint
    checkpoint: Path | None
    adapter: Path | None  # the checkpoint, if that is what it holds
    encoder: Encoder
    notices: list[str]
    base_is_named: bool  # by the user, who then knows better than the checkpoint

    @property
    def name(self) -> str:
        return str(self.adapter or self.blueprint.source.name)

    @property
    def limit(self) -> int | None:
        """Of a prompt and its reply together."""
        return self.blueprint.options.max_length

    def within(self, limit: int) -> "Trained":
        blueprint, encoder = _limited(self.blueprint, limit)
        return replace(self, blueprint=blueprint, encoder=encoder)

    def load_base(self, quiet: bool = False) -> PreTrainedModel:
        source, options = self.blueprint.source, self.blueprint.options
        state = read_checkpoint_json(self.adapter / STATE) if self.adapter else {}
        if problem := find_change(source, weights_hash(source) if state.get("weights") else None, state, self.adapter):
            if not self.base_is_named:
                raise Refused(f"{problem} Give the right model as --model, or this one to use it regardless.")
            warnings.warn(problem, stacklevel=1)
        model = load_weights(source.name, source, options, self.blueprint.placement, quiet)
        ready_for_training(model)
        given = model.generation_config.eos_token_id
        stops = list(given) if isinstance(given, list) else [given]
        stops += [getattr(source.tokenizer, "eos_token_id", None), *self.encoder.stop_tokens()]
        stops = [token for token in dict.fromkeys(stops) if token is not None]
        model.generation_config.eos_token_id = stops or None
        return model

    def adapt(self, model: PreTrainedModel, in_fp32: bool = False) -> Any:
        if not self.adapter:
            return model.eval()
        try:
            with warnings.catch_warnings(), adapting(model):
                warnings.filterwarnings("error", "Found missing adapter keys")  # PEFT would leave them at zero
                # Through the host, or every rank would read it onto GPU 0.
                arguments = {"autocast_adapter_dtype": in_fp32, "torch_device": "cpu"}
                return PeftModel.from_pretrained(model, str(self.adapter), **arguments).eval()
        except (OSError, SafetensorError, ValueError, TypeError, KeyError, RuntimeError, UserWarning) as error:
            raise Refused(
                f"The adapter in {self.adapter} does not load into {self.blueprint.source.name}: "
                f"{first_line(error)[:200]}. Give the model that it was trained on as --model."
            ) from error


def find_trained(command: str, adapters: str | None, asked: SftOptions) -> Trained:
    """What is set in `asked` overrides the checkpoint."""
    given = with_system_text(asked).model_dump(exclude_unset=True)
    if not adapters and asked.model and _is_of_a_run(user_path(asked.model)):
        adapters = given.pop("model")
    if not (adapters or asked.model):
        raise Refused("No model was named. Add --adapters with a checkpoint, or --model with a hub id or a folder.")
    unused, notices = unused_by(command, asked)
    given = {name: value for name, value in given.items() if name not in unused}
    with paths_checked():
        checkpoint = _checked(user_path(adapters).absolute(), notices) if adapters else None
        adapter = checkpoint if checkpoint and (checkpoint / "adapter_config.json").exists() else None
        saved = _saved_options(checkpoint, bool(adapter), given, command) if checkpoint else {}
        if checkpoint and not adapter and given.pop("model", None):
            notices.append(f"--model has no effect: {checkpoint} holds every weight.")
        engine, device_type = ({"engine": "stock"}, "cpu") if command == "export" else ({}, "auto")  # it runs no layer
        options = complete(check_values(saved | given | engine)[0], needs_data=False)
        placement = choose_placement(options.torch_dtype, device_type=device_type)
        blueprint = make_blueprint(options.updated(adapters=adapter), placement, trains=False)
        blueprint, source = blueprint.with_options(adapters=None), blueprint.source
        require_bitsandbytes(blueprint.options)
        limit = options.max_model_len or dynamic_reach(source.text) or blueprint.options.max_model_len
        limit = min(filter(None, [limit, options.max_length]), default=None)
        blueprint, encoder = _limited(blueprint, limit)
    return Trained(blueprint, checkpoint, adapter, encoder, notices + blueprint.notices, "model" in given)


def _is_of_a_run(folder: Path) -> bool:
    with paths_checked():
        return (folder / "args.json").is_file() or (bool(versions_in(folder)) and not (folder / "config.json").exists())


def _limited(blueprint: Blueprint, limit: int | None) -> tuple[Blueprint, Encoder]:
    blueprint, source = blueprint.with_options(max_length=limit), blueprint.source
    vocabulary = source.text.vocab_size
    return blueprint, Encoder(source.tokenizer, vocabulary, blueprint.options, None, source.stop_tokens, trains=False)


def _checked(given: Path, notices: list[str]) -> Path:
    folder, said = choose_checkpoint(given)
    notices += said
    if not any((folder / name).is_file() for name in ("adapter_config.json", "config.json")):
        problem = "is not a checkpoint" if folder.exists() else "does not exist"
        raise Refused(f"{folder} {problem}. {NAME_A_CHECKPOINT}.")
    if damage := find_damaged_weights(folder):
        raise Refused(f"Cannot use {folder}: {damage}. Copy it again, or use another checkpoint.")
    return folder


def _saved_options(checkpoint: Path, is_adapter: bool, given: dict[str, Any], command: str) -> dict[str, Any]:
    """ms-swift's args.json has the same names for these, and a bare PEFT adapter names its base."""
    arguments = read_checkpoint_json(checkpoint / "args.json")
    if arguments.get("format_version", 0) > FORMAT_VERSION:
        raise Refused(f"{checkpoint} was written by longspan in a newer format. Upgrade longspan.")
    names = list(_OF_ADAPTERS) if is_adapter else []
    if is_adapter and given.get("model") in (None, arguments.get("model")):
        names.append("model_revision")
    # A whole model's config.json has its scaling, but cannot always say that there is none on purpose.
    if (rope := arguments.get("rope_scaling")) and "rope_scaling" not in given and (is_adapter or rope == "none"):
        names += ["rope_scaling", "max_model_len"]
    if arguments.get("quant_bits") or command == "export":  # weights are rounded to it before they are quantised
        names.append("torch_dtype")
    base = read_checkpoint_json(checkpoint / "adapter_config.json").get("base_model_name_or_path")
    found = {name: arguments[name] for name in names if arguments.get(name) is not None}
    if is_adapter and arguments.get("quant_bits"):
        found["quant_experts"] = had_quantised_experts(arguments)
    return {"model": base if is_adapter else str(checkpoint)} | found
