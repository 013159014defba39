"""Checks that a run's other flags are compatible with --tp_size and --shard."""

import torch
from transformers import PreTrainedConfig

from longspan.models.compact import stays_quantised, stored_format
from longspan.options.schema import BuildOptions
from longspan.parallel import tensor
from longspan.utils.errors import Refused


def check_division(config: PreTrainedConfig, options: BuildOptions) -> None:
    """Refuse options that do not work with --tp_size or --shard, and name flags that do work."""
    if not options.is_divided:
        return
    splits, shards_all = options.tp_size > 1, options.shard == "full"
    flag = f"--tp_size {options.tp_size}" if splits else f"--shard {options.shard}"
    as_sequence = f"--tp_size 1 --sequence_parallel_size {options.tp_size * options.sequence_parallel_size}"
    without = f"{as_sequence} --shard none" if splits else "--shard none"
    is_quantised = options.quant_bits or (stored_format(config, options) and stays_quantised(options))
    rules = [
        (not options.is_tiled, "--engine stock", "--engine tiled"),
        (options.use_galore, "--use_galore, which needs whole matrices", without),
        (
            options.optim == "adamw_8bit",
            "8-bit optimizer state, whose rounding would vary with the split",
            "--optim adamw",
        ),
        (splits and options.quant_bits, "quantised weights", f"{as_sequence} --shard full"),
        (splits and options.use_dora, "DoRA, whose norms span the ranks", f"{as_sequence} --shard full"),
        (shards_all and options.quant_bits == 8, "8-bit weights", "--quant_bits 4, or --shard optimizer"),
        (
            shards_all and is_quantised and torch.__version__ < "2.12",
            "quantised weights before torch 2.12",
            "a newer torch, or --shard optimizer",
        ),
        (shards_all and is_quantised and options.use_dora, "DoRA on quantised weights", "--shard optimizer"),
        (
            (splits or shards_all) and options.offload_weights,
            "--offload_weights",
            "--shard full --offload_optimizer true",
        ),
        (
            options.offload_optimizer and options.offload_weights,
            "both --offload_weights and --offload_optimizer",
            "one of them, or --shard full --offload_optimizer true",
        ),
    ]
    for applies, what, remedy in rules:
        if applies:
            raise Refused(f"{flag} cannot be combined with {what}. Use {remedy}.")
    if splits:
        tensor.check_tensor_size(config, options.tp_size, options.sequence_parallel_size)
