"""Where a model comes from, and the parts of it that load in a moment: its configuration and tokenizer."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from longspan.errors import Refused, first_line
from longspan.files import user_path
from longspan.models.hub_code import forget_named_kernels
from longspan.options.schema import ModelOptions

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute folder, for `from_pretrained`
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None  # rows of input_ids need none

    @property
    def text(self) -> PreTrainedConfig:
        """The language model's configuration, which a checkpoint with a vision tower has inside its own."""
        return self.config.get_text_config(decoder=True)

    @property
    def auto_class(self) -> Any:
        """That loads all of the checkpoint, so that what is saved is of the same class."""
        is_wrapped = self.text is not self.config and type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def find_model(options: ModelOptions, needs_weights: bool = True) -> Source:
    """ModelScope downloads a whole folder at once, so it is told if the weights can be left out."""
    folder = user_path(options.model)
    if folder.exists():
        return _read(str(_checked_folder(folder)), options)
    try:
        validate_repo_id(options.model)
    except HFValidationError:
        raise Refused(f"The model folder {folder} does not exist. Give a folder or a hub id as --model.") from None
    tried = f"The model {options.model} is not a folder"
    if options.use_hf is not False:
        try:
            PreTrainedConfig.get_config_dict(options.model)
        except OSError as error:
            tried += f", and the Hugging Face hub did not serve it ({first_line(error)})"
        else:
            return _read(options.model, options)
    remedy = "Check the name, and run `hf auth login` for a gated model."
    if options.use_hf is True:
        raise Refused(f"{tried}. {remedy}")
    if not find_spec("modelscope"):
        raise Refused(f"{tried}. {remedy} To look on ModelScope, install the extra longspan[modelscope].")
    from modelscope import snapshot_download

    try:
        downloaded = snapshot_download(options.model, ignore_patterns=None if needs_weights else list(_WEIGHT_FILES))
    except Exception as error:  # its errors share no base class
        raise Refused(f"{tried}; ModelScope did not serve it ({first_line(error)}). {remedy}") from error
    return _read(str(downloaded), options)


def _checked_folder(folder: Path) -> Path:
    if (folder / "adapter_config.json").exists():
        raise Refused(
            f"{folder} holds an adapter, not a model. Give its base model as --model, "
            "or continue its run with --resume_from_checkpoint."
        )
    if not (folder / "config.json").is_file():
        raise Refused(f"{folder} has no config.json. Give the folder that `save_pretrained` wrote as --model.")
    return folder.absolute()


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def _read(name: str, options: ModelOptions) -> Source:
    # For a folder without tokenizer files transformers makes up an empty tokenizer, which would encode nothing.
    is_there = not Path(name).is_dir() or has_tokenizer(Path(name))
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=options.trust_remote_code)
        tokenizer = (
            AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code) if is_there else None
        )
    except Exception as error:  # a damaged file surfaces as whatever its parser raises
        remedy = "Download it again, or upgrade transformers if the model is new."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, add --trust_remote_code true."
        raise Refused(f"Cannot read the configuration or tokenizer of {name}: {first_line(error)}. {remedy}") from error
    forget_named_kernels(config)
    if tokenizer is not None and len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        tokenizer = None
    return Source(name, config, tokenizer)
