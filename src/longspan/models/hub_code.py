"""The ways in which loading a model would download and run kernels from the hub, and what keeps each from doing so.

The main one is `from_pretrained`'s own, which `load_weights` switches off. `runners/stock.py` has those of the stock
model.
"""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec

from transformers import PreTrainedConfig

from longspan.options.schema import BuildOptions
from longspan.utils.swap import swapped, swapped_item

_OWN_ATTENTION = (None, "eager", "sdpa", "flex_attention")
_OWN_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")


def forget_named_kernels(config: PreTrainedConfig) -> None:
    """A config.json can name a repository as its attention, or a kernel from one for its experts."""
    if config._attn_implementation not in _OWN_ATTENTION:
        config._attn_implementation = None
    if config._experts_implementation not in _OWN_EXPERTS:
        config._experts_implementation = None
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            forget_named_kernels(part)


def import_bitsandbytes(options: BuildOptions) -> None:
    """Before PEFT does. On a CPU with AVX-512 BF16, importing bitsandbytes 0.50 fetches a kernel that we never use."""
    is_needed = options.tuner_type != "full" or options.optim == "adamw_8bit"
    if is_needed and "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        with swapped_item(sys.modules, "kernels", None), swapped(log, "disabled", True):
            import_module("bitsandbytes")
