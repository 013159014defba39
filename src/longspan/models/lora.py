"""LoRA through PEFT."""

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longspan.errors import Refused, first_line
from longspan.options.schema import TuningOptions
from longspan.text import nearest


def add_lora(model: PreTrainedModel, options: TuningOptions) -> PeftModel:
    """Adapters take the model's dtype. The optimizer holds them in fp32."""
    dtype = model.dtype
    targets = [name for name in options.target_modules if name != "all-linear"]
    _check_names(model, "target_modules", targets)
    _check_names(model, "modules_to_save", options.modules_to_save)
    if "all-linear" in options.target_modules:
        head = model.get_output_embeddings()
        linear = (
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
        )
        targets += sorted({name.rpartition(".")[2] for name in linear})
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        modules_to_save=options.modules_to_save or None,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
    )
    try:
        adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    except (TypeError, ValueError) as error:
        raise Refused(f"PEFT refused: {first_line(error)}. Change --target_modules or --modules_to_save.") from error
    for parameter in (x for x in adapted.parameters() if x.requires_grad):
        parameter.data = parameter.data.to(dtype)  # on 8-bit layers and on the meta device PEFT leaves them in fp32
    return adapted


def _check_names(model: PreTrainedModel, flag: str, names: list[str]) -> None:
    """PEFT passes over a misspelt name as long as another one matches."""
    paths = [path for path, _ in model.named_modules()]
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in paths):
            suggestion = nearest(name, {path.rpartition(".")[2] for path in paths})
            raise Refused(f"--{flag}: the model has no module {name!r}. Did you mean {suggestion!r}?")
