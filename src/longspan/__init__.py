"""Fine-tune Hugging Face language models on very long text, with exact gradients.

The names below are the public interface. docs/architecture.md has a picture of the packages behind it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longspan.utils.errors import Failed, Refused

if TYPE_CHECKING:
    from longspan.commands.api import data, evaluate, export, infer, plan, pt, rlhf, sft, verify
    from longspan.commands.load import LoadedModel, load
    from longspan.engine.prepare import prepare, token_logprobs, unprepare
    from longspan.engine.trainer import share_batches
    from longspan.evaluation.reply import Reply
    from longspan.ui.command import web_ui

__version__ = "0.2.0"
__all__ = [
    "Failed",
    "LoadedModel",
    "Refused",
    "Reply",
    "data",
    "evaluate",
    "export",
    "infer",
    "load",
    "plan",
    "prepare",
    "pt",
    "rlhf",
    "sft",
    "share_batches",
    "token_logprobs",
    "unprepare",
    "verify",
    "web_ui",
]

# These are imported on first use, because torch takes seconds to import and `longspan --help` must be quick.
_LAZY = {
    **dict.fromkeys(("sft", "pt", "rlhf", "plan", "data", "verify", "infer", "evaluate", "export"), "commands.api"),
    **dict.fromkeys(("load", "LoadedModel"), "commands.load"),
    **dict.fromkeys(("prepare", "unprepare", "token_logprobs"), "engine.prepare"),
    "share_batches": "engine.trainer",
    "Reply": "evaluation.reply",
    "web_ui": "ui.command",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'longspan' has no attribute {name!r}")
    return getattr(import_module(f"longspan.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
