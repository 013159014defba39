"""Where a LoRA step spends its time on a CPU, by PyTorch operator, for a dense and a hybrid shape.

The times are one thread's CPU time, so other processes hardly change them.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from benchmarks.memory import run_parts

SHAPES, TOKENS, TILE, SHOWN = Path(__file__).parent / "shapes", 4096, 1024, 8
# Qwen3.5-9B at an eighth of its width, with the same head sizes and one period of its layers.
HYBRID = {"hidden_size": 512, "intermediate_size": 1536, "vocab_size": 3840, "num_hidden_layers": 4}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 4}


class Timing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, result = time.thread_time(), func(*args, **kwargs or {})
        self.seconds[func.overloadpacket.__name__] += time.thread_time() - start
        return result


def profile(shape: str, **changes: Any) -> Iterator[str]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = AutoConfig.from_pretrained(SHAPES / shape, **changes)
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_config(config, dtype=torch.float32), lora)
    model, ids = longspan.prepare(model.train(), TILE), torch.randint(config.vocab_size, (1, TOKENS))

    def step(tokens: int = TOKENS) -> float:
        start = time.thread_time()
        model(ids[:, :tokens], labels=ids[:, :tokens]).loss.backward()
        return time.thread_time() - start

    step(TILE + 1)
    yield f"{shape}: a step of {TOKENS:,} tokens takes {step():.2f} s.\n\n| Operator | Seconds |\n|---|--:|"
    with Timing() as timing:
        step()
    yield from (f"| `{name}` | {seconds:.2f} |" for name, seconds in timing.seconds.most_common(SHOWN))


if __name__ == "__main__":
    parts = {"dense": lambda _: profile("bench"), "hybrid": lambda _: profile("qwen3.5-9b", **HYBRID)}
    sys.exit(run_parts(parts, __doc__))
