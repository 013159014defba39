"""Writes a tokenizer so that transformers 4, llama.cpp and Ollama read it as transformers 5 does."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from longspan.models.saving import copy_matching
from longspan.options.prompting import Prompting, stored_view, without_settings
from longspan.utils.errors import first_line

SETTINGS = "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"  # a vision model's processor prefers this file, and its tokenizer ignores it
TOKENIZER_FILES = (
    *("tokenizer.json", SETTINGS, "special_tokens_map.json"),
    # transformers 5 saves none of these. Converters to GGUF and the slow tokenizers of transformers 4 read them.
    *("*.model", "*.tiktoken", "vocab.*", "merges.txt", "tekken.json", "added_tokens.json"),
)
_SET_BY_A_RUN = ("model_max_length", "continues_text", "image_settings")


def is_same_tokenizer(one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    """Whether the two have the same tokens and split text alike. Their chat templates may differ."""

    def facts(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        steps = [str(getattr(backend, name, None)) for name in ("normalizer", "pre_tokenizer")]
        special = [tokenizer.special_tokens_map, tokenizer.added_tokens_decoder, tokenizer("a").input_ids]
        return [*steps, *special, tokenizer.get_vocab()]

    return facts(one) == facts(other)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, origin: Path | None = None) -> None:
    """Save `tokenizer`. `origin` is a folder with the same tokenizer, whose files replace those of transformers 5."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(first_line(error)) from error  # `tokenizers` raises a bare Exception for a full disk
    saved = _read_settings(folder)
    if origin:
        copy_matching(origin, folder, TOKENIZER_FILES)
    settings = {key: x for key, x in _read_settings(folder).items() if key not in _SET_BY_A_RUN}
    settings |= {key: saved[key] for key in _SET_BY_A_RUN if key in saved}
    # Programs that read the template only from here must not get the base's.
    if settings.pop("chat_template", None) and isinstance(tokenizer.chat_template, str):
        settings["chat_template"] = tokenizer.chat_template
    _write_settings(folder, _for_transformers_4(settings, tokenizer))


def save_processor_template(tokenizer: PreTrainedTokenizerBase, base: Path, folder: Path) -> None:
    """Keep the chat template for images that only the base's processor has, with the run's system prompt.

    If the run had images or another template, then the tokenizer's template is the one for the processor too.
    """
    if stored_view(tokenizer) or not all((base / name).is_file() for name in (PROCESSOR_TEMPLATE, SETTINGS)):
        return
    prompting, jinja = Prompting.of(tokenizer), base / "chat_template.jinja"
    of_text = jinja.read_text("utf-8") if jinja.is_file() else _read_settings(base).get("chat_template") or ""
    if isinstance(of_text, str) and without_settings(of_text) == (prompting.template or ""):
        template = without_settings(json.loads((base / PROCESSOR_TEMPLATE).read_bytes())["chat_template"])
        (folder / PROCESSOR_TEMPLATE).write_text(json.dumps({"chat_template": prompting.front + template}))


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]


def set_adds_bos(folder: Path, adds: bool) -> None:
    _write_settings(folder, _read_settings(folder) | {"add_bos_token": adds})


def _for_transformers_4(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    added = {str(token): x.__getstate__() for token, x in tokenizer.added_tokens_decoder.items()}
    return {"added_tokens_decoder": added} | settings | {"add_bos_token": adds_bos(tokenizer)}


def _read_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / SETTINGS).read_bytes())


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")
