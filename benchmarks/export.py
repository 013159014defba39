"""The peak memory of `longspan export` on a model of 8 shards, above that of its imports.

The weights are random. Resident memory includes the pages of the weight files that are mapped at the time.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import run_command, wait_for_peak
from longspan.runs.manifest import write_json

SHARDS, MOST_SHARE = 8, 0.5
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 28, "vocab_size": 32000}
CASES = {"LoRA": {}, "DoRA": {"use_dora": True}, "QLoRA": {}, "LoRA and the head": {"modules_to_save": ["lm_head"]}}
IMPORTS = "import longspan.commands.export"


def write_models(folder: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    from longspan.models.hub_code import import_bitsandbytes
    from longspan.options.schema import SftOptions

    import_bitsandbytes(SftOptions())
    model = LlamaForCausalLM._from_config(LlamaConfig(num_attention_heads=8, **SHAPE), dtype=torch.bfloat16)
    model.save_pretrained(folder / "base", max_shard_size=int(2 * model.num_parameters() / (SHARDS - 0.5)))
    for name, settings in CASES.items():
        base = LlamaForCausalLM.from_pretrained(folder / "base", use_kernels=False)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
        get_peft_model(base, config).save_pretrained(folder / name)
    write_json(folder / "QLoRA" / "args.json", {"quant_bits": 4, "torch_dtype": "bfloat16"})


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        # A process of its own, because a child's peak starts from its parent's resident size.
        writer = multiprocessing.get_context("spawn").Process(target=write_models, args=[folder := Path(scratch)])
        writer.start()
        writer.join()
        sizes = [file.stat().st_size for file in (folder / "base").glob("*.safetensors")]
        imports = wait_for_peak(subprocess.Popen([sys.executable, "-c", IMPORTS], stderr=subprocess.DEVNULL))
        print(f"{len(sizes)} shards, {sum(sizes) / 2**20:,.0f} MiB. Imports: {imports / 2**20:,.0f} MiB.\n")
        print("| Adapter | Peak above the imports (MiB) | Share of the model | Time (s) |\n|---|--:|--:|--:|")
        shares = []
        for name in CASES:
            start = time.perf_counter()
            peak = run_command("export", "--adapters", str(folder / name)) - imports
            shares.append(peak / sum(sizes))
            print(
                f"| {name} | {peak / 2**20:,.0f} | {shares[-1]:.0%} | {time.perf_counter() - start:.0f} |", flush=True
            )
    if missed := max(shares) > MOST_SHARE:
        print(f"Missed target: at most {MOST_SHARE:.0%} of the model")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
