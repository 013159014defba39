"""Fine-tune Hugging Face language models on very long text, with exact gradients.

`engine/` is the algorithm, on top of `attention/` and `parallel/`. To follow a command, read `cli.py`, `options/` and
then its package: `train/`, `plan/`, `data/`, `infer/`, `verify/` or `ui/`. They build a model with `models/`, run it
through `runners/`, and start ranks with `launch/`.

Shared by all: `errors.py`, `text.py`, `terminal.py`, `bar.py`, `files.py`, `devices.py`, `stopping.py`, `streams.py`,
`addresses.py`, `cards.py`, `hubs.py`, `labels.py`, `prefix_tree.py` and `swap.py`.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from longspan.utils.errors import Failed, Refused

if TYPE_CHECKING:
    from longspan.commands.api import pt, rlhf, sft
    from longspan.commands.data import data
    from longspan.commands.export import export
    from longspan.commands.load import LoadedModel, load
    from longspan.commands.plan import plan
    from longspan.engine.prepare import prepare, token_logprobs, unprepare
    from longspan.engine.trainer import share_batches
    from longspan.evaluation.reply import Reply
    from longspan.infer.command import evaluate, infer
    from longspan.ui.command import web_ui
    from longspan.verify.command import verify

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

# Importing torch takes seconds, which `longspan --help` must not pay.
_LAZY = {
    "prepare": "longspan.engine.prepare",
    "unprepare": "longspan.engine.prepare",
    "token_logprobs": "longspan.engine.prepare",
    "share_batches": "longspan.engine.trainer",
    "sft": "longspan.commands.api",
    "rlhf": "longspan.commands.api",
    "pt": "longspan.commands.api",
    "evaluate": "longspan.infer.command",
    "export": "longspan.commands.export",
    "load": "longspan.commands.load",
    "LoadedModel": "longspan.commands.load",
    "Reply": "longspan.evaluation.reply",
    "web_ui": "longspan.ui.command",
}


class _CommandPackage(ModuleType):
    """A package that has its command's name. Importing it would replace a function of that name, so it is both."""

    def __call__(self, **options: Any) -> dict[str, Any]:
        """Takes the command's flags as keywords, and returns its result."""
        command = import_module(f"{self.__name__}.command")
        return getattr(command, self.__name__.rpartition(".")[2])(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can be the target of another process, as a function can."""
        return import_module, (self.__name__,)


for _name in ("data", "infer", "plan", "verify"):  # their __init__.py is only a docstring
    import_module(f"longspan.{_name}").__class__ = _CommandPackage


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'longspan' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
