"""The model that the parts check, and one training step of it."""

import gc
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from benchmarks.gpu_check.machine import DEVICE, DTYPE, LORA_RANK, SHAPE
from longspan.models.blueprint import make_blueprint
from longspan.models.placement import choose_placement
from longspan.options.resolve import check_values, complete
from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import survey
from longspan.utils.devices import is_out_of_memory, peak_memory

SHAPES = Path(__file__).parents[1] / "shapes"


class Step(NamedTuple):
    seconds: float
    peak: int
    loss: float


def build(shape: str = SHAPE, **changes: Any) -> Any:
    """With LoRA on all linear layers, and none on stacked experts. B is not zero, where it would hide A's gradient."""
    torch.manual_seed(0)
    with DEVICE:
        config = AutoConfig.from_pretrained(SHAPES / shape, **changes)
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
    layers = [name.rpartition(".")[2] for name, x in model.get_decoder().named_modules() if type(x) is torch.nn.Linear]
    lora = LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules=sorted(set(layers)), task_type="CAUSAL_LM")
    model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
        elif name.endswith("A_log"):  # a recurrence starts out forgetting within a token, which would hide its state
            torch.nn.init.uniform_(parameter, -7, -2)
    return model.train()


def random_row(model: Any, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(model.config.vocab_size, (1, length), generator=generator).to(DEVICE)


def prepared_as_by_sft(**flags: Any) -> tuple[Any, Estimator]:
    flags |= {"model": SHAPES / SHAPE, "lora_rank": LORA_RANK, "lora_dropout": 0, "gradient_accumulation_steps": 1}
    blueprint = make_blueprint(
        complete(check_values(flags), needs_data=False), choose_placement(str(DTYPE).split(".")[1])
    )
    estimator = Estimator(blueprint, survey(blueprint.options, DEVICE, 1))  # while the device's memory is free
    model = build()
    blueprint.runner.attach(model, budget=estimator.budget, planner=estimator.planner)
    return model, estimator


def take_step(model: Any, optimizer: torch.optim.Optimizer, length: int) -> Step | None:
    """None stands for out of memory."""
    ids = random_row(model, length)
    optimizer.zero_grad()
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    try:
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        value = loss.item()  # which waits for the device
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    return Step(time.perf_counter() - start, peak_memory(DEVICE), value)


def idle_optimizer(model: Any) -> torch.optim.Optimizer:
    """Its learning rate is 0, so that all steps on one row have one loss."""
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.0)


@contextmanager
def kernel_faults() -> Iterator[list[str]]:
    """longspan passes over a faulty kernel with a warning, and trains on. Here that is a finding."""
    faults: list[str] = []

    def show(message: Warning | str, _: object, filename: str, *__: object) -> None:
        if "kernel" in str(message) and Path(filename).is_relative_to(Path(longspan.__file__).parent):
            faults.append(str(message))
            print(f"\nFault: {message}\n")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield faults
