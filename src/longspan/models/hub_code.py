"""Stops model loading from downloading and running kernels from the hub.

The main route, `from_pretrained`'s `use_kernels`, is switched off in `build.py`. This file closes the others.
"""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec

import transformers
from transformers import PreTrainedConfig

from longspan.engine.hf.support import quantisation
from longspan.options.schema import BuildOptions, ModelOptions
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped, swapped_item

_OWN_ATTENTION = (None, "eager", "sdpa", "flex_attention")
_OWN_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")
# Quantisations and model types whose stock code fetches its CUDA kernels.
_FETCHING = ("mxfp4", "nvfp4", "fp8", "fbgemm_fp8", "eetq", "rwkv")


def forget_named_kernels(config: PreTrainedConfig) -> None:
    """Reset the attention and experts implementations in `config` unless built in. They could name hub kernels."""
    if config._attn_implementation not in _OWN_ATTENTION:
        config._attn_implementation = None
    if config._experts_implementation not in _OWN_EXPERTS:
        config._experts_implementation = None
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            forget_named_kernels(part)


def import_bitsandbytes(options: BuildOptions) -> None:
    """Import bitsandbytes with the `kernels` package hidden, before PEFT imports it.

    On a CPU with AVX-512 BF16, importing bitsandbytes 0.50 would download a kernel that longspan never uses.
    """
    is_needed = options.tuner_type != "full" or options.optim == "adamw_8bit"
    if is_needed and "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        with swapped_item(sys.modules, "kernels", None), swapped(log, "disabled", True):
            import_module("bitsandbytes")


def check_stock_kernels(config: PreTrainedConfig, options: ModelOptions, device_type: str) -> None:
    """Refuse what would download and run a kernel from the hub, unless the user trusts such code."""
    if options.trust_remote_code:
        return
    allow = "To let transformers download and run it, add --trust_remote_code true."
    if options.attn_impl.startswith("flash_attention_"):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        compatible = getattr(kind, "_compatible_flash_implementations", None) or [options.attn_impl]
        is_installed = getattr(transformers.utils, f"is_flash_attn_{options.attn_impl[-1]}_available")()
        if not is_installed or options.attn_impl not in compatible:
            raise Refused(
                f"With --engine stock, --attn_impl {options.attn_impl} would be a kernel from the hub here. "
                f"Use --attn_impl sdpa, or install its package. {allow}"
            )
    for name in (config.model_type, quantisation(config).get("quant_method")):
        if device_type == "cuda" and name in _FETCHING:
            raise Refused(f"On a GPU transformers runs {name} models with a kernel from the hub. {allow}")
