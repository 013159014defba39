"""Where a model comes from, and the parts of it that load in a moment: its configuration and tokenizer."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import CONFIG_NAME

from longspan.engine.hf.structure import CLASSIFIER
from longspan.models.hub_code import forget_named_kernels
from longspan.models.tokenizer_files import is_same_tokenizer
from longspan.options.prompting import PLAIN, Prompting, adopt_arguments
from longspan.options.schema import ModelOptions, WorkloadOptions
from longspan.runs.best import choose_checkpoint
from longspan.runs.names import ARGUMENTS
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.hubs import from_a_hub
from longspan.utils.notices import collected

SCORE = "score.weight"  # the head of a classifier or a reward model
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute folder, for `from_pretrained`
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None  # None if the model has none; pre-tokenised rows still work
    revision: str | None = None  # the commit on the Hugging Face hub, from which every file is read
    stop_tokens: tuple[int, ...] = ()  # the token ids that end generation, by the model's settings
    own_tokenizer: Path | None = None  # the adapter's folder, if `tokenizer` is from there and differs from the model's
    stored_vocabulary: int | None = None  # the embedding's rows in the files, if an adapter has resized it
    has_new_head: bool = False  # a language model is loaded as a classifier, so its files lack `SCORE`

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith(CLASSIFIER) for name in self.config.architectures or ())

    @property
    def text(self) -> PreTrainedConfig:
        """The language model's configuration. In a model with a vision tower, it is nested inside `config`."""
        return self.config.get_text_config(decoder=True)

    @property
    def auto_class(self) -> Any:
        """The Auto class that loads the whole checkpoint, vision tower included, so that it is saved whole too."""
        if self.is_classifier:
            return AutoModelForSequenceClassification
        is_wrapped = self.text is not self.config and type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def find_model(options: WorkloadOptions, needs_weights: bool = True, resumed: Path | None = None) -> Source:
    """Find the model, and read its configuration and tokenizer.

    If the adapter or the `resumed` checkpoint has a tokenizer, that is used instead, because it records how prompts
    were formatted in training.
    """
    source, checkpoint = (
        _find(options, needs_weights),
        resumed or (Path(options.adapters) if options.adapters else None),
    )
    of_base = None if source.tokenizer is None else Prompting.of(source.tokenizer).template
    if checkpoint and has_tokenizer(checkpoint):
        tokenizer = _read_tokenizer(checkpoint, options)
        is_same = source.tokenizer is not None and is_same_tokenizer(tokenizer, source.tokenizer)
        source = replace(source, tokenizer=tokenizer, own_tokenizer=None if is_same else checkpoint)
    if source.tokenizer is not None and (folder := checkpoint or Path(source.name)).is_absolute():
        adopt_arguments(source.tokenizer, read_checkpoint_json(folder / ARGUMENTS))
        prompting = Prompting.of(source.tokenizer)
        if prompting.template == PLAIN and options.given.get("use_chat_template") and not resumed:
            prompting._replace(template=of_base).store(source.tokenizer)
    return source


def _read_tokenizer(folder: Path, options: ModelOptions) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    except Exception as error:  # a damaged file surfaces as whatever its parser raises
        raise Refused(f"Cannot read the tokenizer in {folder}: {first_line(error)}. Copy it again.") from error


def _find(options: ModelOptions, needs_weights: bool) -> Source:
    """Find the model in a folder or on a hub.

    `needs_weights` matters only for ModelScope, which downloads the whole folder at once but can skip the weights.
    """
    name, folder = options.model, user_path(options.model)
    if folder.exists():
        return _read(str(_checked_folder(folder)), options)
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise Refused(f"The model folder {folder} does not exist. Give a folder or a hub id as --model.") from None

    def from_hugging_face() -> Source:
        # The cache keeps a file in a folder that is named after its commit.
        commit = Path(hf_hub_download(name, CONFIG_NAME, revision=options.model_revision)).parent.name
        return _read(name, options, commit)

    def from_modelscope(is_offline: bool) -> Source:
        from modelscope import snapshot_download

        left_out = None if needs_weights else list(_WEIGHT_FILES)
        found = snapshot_download(name, options.model_revision, local_files_only=is_offline, ignore_patterns=left_out)
        return _read(str(found), options)

    return from_a_hub(f"The model {name}", options.use_hf, from_hugging_face, from_modelscope)


def _checked_folder(folder: Path) -> Path:
    if (folder / "adapter_config.json").exists():
        raise Refused(
            f"{folder} holds an adapter, not a model. Give it as --adapters to train it further on any data, "
            "or as --resume_from_checkpoint to finish its run."
        )
    with collected():
        checkpoint = choose_checkpoint(folder)
    if checkpoint != folder:
        flag = "--adapters" if (checkpoint / "adapter_config.json").exists() else "--model"
        raise Refused(f"{folder} is a run's folder, not a model. Give {flag} {checkpoint}.")
    if not (folder / "config.json").is_file():
        raise Refused(f"{folder} has no config.json. Give the folder that `save_pretrained` wrote as --model.")
    return folder.absolute()


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def _read(name: str, options: ModelOptions, revision: str | None = None) -> Source:
    # For a folder without tokenizer files transformers makes up an empty tokenizer, which would encode nothing.
    is_there = not Path(name).is_dir() or has_tokenizer(Path(name))
    arguments = {"trust_remote_code": options.trust_remote_code, "revision": revision}
    try:
        config = AutoConfig.from_pretrained(name, **arguments)
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments) if is_there else None
    except Exception as error:  # a damaged file surfaces as whatever its parser raises
        remedy = "Download it again, or upgrade transformers if the model is new."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, add --trust_remote_code true."
        raise Refused(f"Cannot read the configuration or tokenizer of {name}: {first_line(error)}. {remedy}") from error
    forget_named_kernels(config)
    if tokenizer is not None and len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        tokenizer = None
    return Source(name, config, tokenizer, revision, _stop_tokens(name, revision, config))


def _stop_tokens(name: str, revision: str | None, config: PreTrainedConfig) -> tuple[int, ...]:
    """The EOS token ids from generation_config.json, or else config.json, as `from_pretrained` finds them."""
    try:
        settings = GenerationConfig.from_pretrained(name, revision=revision)
    except (OSError, ValueError):
        settings = config.get_text_config(decoder=True)
    stops = getattr(settings, "eos_token_id", None)
    return tuple(token for token in (stops if isinstance(stops, list) else [stops]) if token is not None)
