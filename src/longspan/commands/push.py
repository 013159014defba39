"""`export --push_to_hub`: uploads a model's or an adapter's folder to the Hugging Face hub, as one commit."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from longspan.models.saving import COMPANIONS
from longspan.models.tokenizer_files import TOKENIZER_FILES
from longspan.options.export import ExportOptions
from longspan.options.schema import HubOptions
from longspan.runs.card import CARD
from longspan.runs.names import ARGUMENTS
from longspan.runs.stored import read_checkpoint_json
from longspan.serving.modelfile import MODELFILE
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.notices import notify
from longspan.utils.terminal import Terminal
from longspan.utils.text import some

_MODEL = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
_CONVERTED = ("model-*.gguf", MODELFILE)
_CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "adapter_config.json"),
    "*processor_config.json",
)
_OF_WEIGHTS = (*_MODEL, *_ADAPTER, *_TEMPLATES, *_CONVERTED)  # a push deletes those that it does not replace
# Only these files are uploaded. A folder may also hold optimizer state, logs or anything else.
_PUBLISHED = (
    *(*_MODEL, *_ADAPTER, *_TEMPLATES, *_CONFIGS, *_CONVERTED, *TOKENIZER_FILES, *COMPANIONS, ARGUMENTS, CARD),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
)
# The keys of args.json that are uploaded: those needed to use an adapter. The other keys hold paths, data set names and
# the system prompt.
_ARGUMENTS = (
    *("format_version", "longspan_version", "model", "model_revision", "torch_dtype", "engine", "tuner_type"),
    *("rope_scaling", "max_model_len", "use_chat_template", "loss_scale", "enable_thinking"),
    *("quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "quant_experts"),
)
_PATH_KEY = re.compile(r"model|.*(_path|_file|_dir)")


def check_push(own: ExportOptions, asked: HubOptions) -> None:
    """Check the flags and the token for a push, as far as that is possible without the network."""
    if asked.use_hf is False:
        raise Refused(
            "--push_to_hub pushes to the Hugging Face hub only, and --use_hf false asks for ModelScope. "
            "Leave out --use_hf, or export without pushing and send the folder with `modelscope upload`."
        )
    if not own.hub_model_id:
        raise Refused("--push_to_hub needs a repository. Add --hub_model_id USER/NAME.")
    try:
        validate_repo_id(own.hub_model_id)
    except HFValidationError as error:
        raise Refused(f"--hub_model_id is not a repository's name: {first_line(error)}. Give USER/NAME.") from None
    if not (token := own.hub_token or get_token()):
        raise Refused("--push_to_hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
    if not re.fullmatch("[!-~]+", token):
        raise Refused("The hub token has a space or another character that is not valid in a token. Copy it again.")


@dataclass(frozen=True)
class Repository:
    api: HfApi = field(repr=False)
    name: str
    files: list[str]  # the files in the repository before the push

    @classmethod
    def open(cls, own: ExportOptions, is_adapter: bool, has_system: bool) -> "Repository":
        """Open the repository, and create it if need be, so that a bad token or name is refused before merging."""
        assert own.hub_model_id
        api = HfApi(token=own.hub_token or get_token())
        remedy = "Check the name, the network, and that the token may write there."
        with _explained(api, Refused, f"Cannot open {own.hub_model_id} on the Hugging Face hub", remedy):
            name = api.create_repo(own.hub_model_id, private=own.hub_private_repo is not False, exist_ok=True).repo_id
            about = api.model_info(name)
        files = [each.rfilename for each in about.siblings or ()]
        if own.hub_private_repo and not about.private:
            raise Refused(
                f"{name} exists and is public, which --hub_private_repo does not change. "
                "Make it private in its settings, or give another --hub_model_id."
            )
        if has_system and own.hub_private_repo is None and not about.private:
            raise Refused(
                f"{name} is public, and the model's chat template holds the run's system prompt. "
                "Give another --hub_model_id, or to publish that prompt add --hub_private_repo false."
            )
        if any(_is_among(file, _MODEL if is_adapter else _ADAPTER) for file in files):
            raise Refused(
                f"{name} holds {'a whole model' if is_adapter else 'an adapter'}, and with both in one repository "
                "transformers would load the wrong weights. Give another --hub_model_id."
            )
        return cls(api, name, files)

    def push(self, folder: Path, message: str, card: str | None, terminal: Terminal, again: str) -> str:
        """Upload `folder`, and return the commit's URL.

        `card`, if given, replaces the folder's model card. `again` is the command that an error suggests for retrying.
        """
        remedy = f"Nothing is lost: {folder} is complete. Push it with `{again}`."
        with _explained(self.api, Failed, f"Could not push to {self.name}", remedy):
            paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
            names = {path.relative_to(folder).as_posix(): path for path in sorted(paths)}
            files = {x: _content(path) for x, path in names.items() if path.is_file() and _is_among(x, _PUBLISHED)}
            files |= {CARD: card.encode()} if card else {}
            if left := [x for x in names if x not in files and x != "additional_chat_templates"]:
                notify(f"Not pushed, because they are not known model files: {some(left)}.")
            # An earlier model.safetensors would be loaded in place of new shards.
            stale = [x for x in self.files if x not in files and _is_among(x, _OF_WEIGHTS)]
            if stale:
                notify(f"Removing the earlier {some(stale)} from the repository. Its history keeps the old files.")
            terminal.say(f"Pushing {folder} to {self.name}")
            changes: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
            changes += [CommitOperationAdd(name, content) for name, content in files.items()]
            return self.api.create_commit(self.name, changes, commit_message=message).commit_url


@contextmanager
def _explained(api: HfApi, kind: type[Exception], problem: str, remedy: str) -> Iterator[None]:
    """Turn any error into a `kind` error that gives `problem`, the cause and `remedy`, with the token masked.

    The original error is not chained, because the server's answer or the client's error may quote the token.
    """
    try:
        yield
    except Exception as error:  # huggingface_hub's errors and its HTTP library's have no common base class
        cause = getattr(error, "server_message", None) or first_line(error)
        raise kind(f"{problem}: {cause.replace(str(api.token), '***').rstrip('.')}. {remedy}") from None


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def _content(path: Path) -> Path | bytes:
    if path.name != ARGUMENTS and not _is_among(path.name, _CONFIGS):
        return path
    written = read_checkpoint_json(path)
    kept = {key: x for key, x in written.items() if key in _ARGUMENTS} if path.name == ARGUMENTS else written
    public = _without_paths(kept)
    return path if public == written else (json.dumps(public, indent=2) + "\n").encode()


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (_PATH_KEY.fullmatch(key) and isinstance(value, str) and PureWindowsPath(value).root)
    }
