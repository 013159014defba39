"""The options that say which weights are trained, and how the others are quantised."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    PositiveInt,
)

from longspan.options.group import Group, option
from longspan.options.value_types import (
    Factor,
    PathText,
    Several,
    Share,
    spelled,
)


class TuningOptions(Group):
    tuner_type: Literal["lora", "qlora", "full"] = option(
        "lora", "What to train. lora: a LoRA adapter. qlora: a LoRA adapter on 4-bit weights. full: every weight."
    )
    adapters: PathText | None = option(
        None,
        "The adapter to load: a checkpoint, a run's folder or a PEFT adapter. Training continues from its weights "
        "with a new optimizer.",
    )
    lora_rank: PositiveInt = option(8, "Rank of the LoRA matrices.")
    lora_alpha: Annotated[int, Field(gt=0, le=2**62)] | Factor = option(
        32, "The LoRA adapter's output is scaled by lora_alpha / lora_rank."
    )
    lora_dropout: Share = option(0.05, "Dropout on the adapter's input. In `rlhf` the default is 0.")
    target_modules: Several = option(
        ["all-linear"], "Modules that get a LoRA adapter. all-linear: every linear layer except the output head."
    )
    target_parameters: Several = option(
        [],
        "Parameters that get a LoRA adapter, for experts that are stacked in one tensor, such as "
        "experts.gate_up_proj. Needs --lora_dropout 0.",
    )
    modules_to_save: Several = option([], "Modules to train in full and save with the adapter, such as lm_head.")
    use_rslora: bool = option(
        False, "Scale the adapter by lora_alpha / sqrt(lora_rank), not by lora_alpha / lora_rank (rsLoRA)."
    )
    use_dora: bool = option(False, "Also train a magnitude vector for each adapted layer (DoRA).")
    quant_method: Annotated[Literal["bnb"], spelled(bitsandbytes="bnb")] = option(
        "bnb", "The library that quantises the weights. Only bitsandbytes is supported."
    )
    quant_bits: Annotated[Literal[4, 8], spelled(**{"4": 4, "8": 8})] | None = option(
        None, "Quantise the layers' frozen weights to this many bits. --tuner_type qlora implies 4."
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The number format of 4-bit weights.")
    bnb_4bit_use_double_quant: bool = option(
        True, "Also quantise the scales of 4-bit weights, which saves a little more memory."
    )
    quant_experts: bool = option(
        True,
        "When quantising to 4 bits, include the stacked experts of a mixture-of-experts model, and not only its "
        "linear layers.",
    )
    use_galore: bool = option(
        False,
        "Save memory in full tuning with GaLore, which keeps optimizer state only for low-rank projections of the "
        "layers' matrices.",
    )
    galore_rank: PositiveInt = option(128, "Rank of GaLore's projections.")
    galore_update_proj_gap: PositiveInt = option(50, "Recompute GaLore's projections every this many steps.")
    galore_scale: Factor = option(1.0, "Multiply GaLore's projected updates by this factor.")
