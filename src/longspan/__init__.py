"""Fine-tune Hugging Face language models on very long text, with exact gradients.

`engine/` is the algorithm, on top of `attention/` and `parallel/`. To follow a command, read `cli.py`, `options/` and
then its package: `train/`, `plan/`, `data/`, `infer/`, `verify/` or `ui/`. They build a model with `models/`, run it
through `runners/`, and start ranks with `launch/`. `deprecated/` keeps the names of earlier releases.

Shared by all: `errors.py`, `text.py`, `terminal.py`, `bar.py`, `files.py`, `devices.py`, `stopping.py`, `streams.py`,
`addresses.py`, `hubs.py`, `labels.py`, `prefix_tree.py` and `swap.py`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from longspan.deprecated.aliases import MovedModuleFinder
from longspan.errors import Failed, Refused

if TYPE_CHECKING:
    from longspan.engine.prepare import prepare, token_logprobs, unprepare
    from longspan.engine.trainer import share_batches
    from longspan.infer.model import load
    from longspan.train.run import pt, rlhf, sft

__version__ = "0.1.0"
__all__ = ["Failed", "Refused", "load", "prepare", "pt", "rlhf", "sft", "share_batches", "token_logprobs", "unprepare"]

# Importing torch takes seconds, which `longspan --help` must not pay.
_LAZY = {
    "prepare": "longspan.engine.prepare",
    "unprepare": "longspan.engine.prepare",
    "token_logprobs": "longspan.engine.prepare",
    "share_batches": "longspan.engine.trainer",
    "sft": "longspan.train.run",
    "rlhf": "longspan.train.run",
    "pt": "longspan.train.run",
    "load": "longspan.infer.model",
}

sys.meta_path.append(MovedModuleFinder())


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'longspan' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
