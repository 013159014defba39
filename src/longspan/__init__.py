"""Fine-tune Hugging Face language models on very long text, with exact gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longspan.errors import Failed, Refused

if TYPE_CHECKING:
    from longspan.engine.prepare import prepare, unprepare
    from longspan.train.run import sft

__version__ = "0.1.0"
__all__ = ["Failed", "Refused", "prepare", "sft", "unprepare"]

# Importing torch takes seconds, which `longspan --help` must not pay.
_LAZY = {"prepare": "longspan.engine.prepare", "unprepare": "longspan.engine.prepare", "sft": "longspan.train.run"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'longspan' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
