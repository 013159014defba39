"""The real commands on a tiny model: `sft` with its defaults, the same run resumed half way, `infer`, and DPO.

With the argument `ranks`, `sft` on two GPUs instead.
"""

import io
import json
import math
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check import FAILED, INCOMPLETE, NOT_APPLICABLE, PASSED
from benchmarks.gpu_check.model import SHAPES
from longspan.commands import cli
from tests.helpers import byte_tokenizer, chat, read_log, write_jsonl

STEPS, QUESTION, ANSWER = 12, "Clause. " * 150 + "Well?", "Yes."
MOST_DRIFT = 0.05  # between the losses of runs that round differently


def command(*words: object) -> str:
    """What it prints. Its errors go to stderr."""
    with redirect_stdout(io.StringIO()) as printed:
        status = cli.main([str(word) for word in words])
    if status:
        raise SystemExit(f"{printed.getvalue()}\n`longspan {words[0]}` exited with status {status}.")
    return printed.getvalue()


def check(folder: Path, tuner: str) -> bool:
    whole, resumed = folder / tuner, folder / f"{tuner}-resumed"
    flags = {"model": folder / "model", "dataset": folder / "rows.jsonl", "output_dir": whole, "tuner_type": tuner}
    flags |= {"max_steps": STEPS, "save_steps": STEPS // 2, "logging_steps": 1, "gradient_accumulation_steps": 1}
    flags |= {"modules_to_save": "lm_head", "learning_rate": 0.02, "tile_size": 1024, "add_version": False}
    command("sft", *(f"--{name}={value}" for name, value in flags.items()))
    half = whole / f"checkpoint-{STEPS // 2}"
    command("sft", "--resume_from_checkpoint", half, "--output_dir", resumed, "--add_version", False)
    asking = "--prompt", QUESTION, "--max_new_tokens", 8
    reply = command("infer", "--adapters", resumed / f"checkpoint-{STEPS}", *asking).strip()

    losses, again = ([line["loss"] for line in read_log(run)] for run in (whole, resumed))
    # CUDA's attention adds in no fixed order, so a resumed run is close and not equal.
    drift = max(abs(x - y) for x, y in zip(losses[STEPS // 2 :], again[-STEPS // 2 :], strict=True))
    passes = losses[-1] < losses[0] / 4 and drift < 0.02 and reply == ANSWER
    cells = f"{losses[0]:.3f} to {losses[-1]:.3f}", f"{drift:.1e}", json.dumps(reply), "yes" if passes else "NO"
    print(f"| {tuner} | {' | '.join(cells)} |")
    return passes


def losses_of(folder: Path, name: str, words: str, data: str = "rows.jsonl") -> list[float]:
    """Of four steps without dropout. `words` are the command and its own flags."""
    flags = {"model": folder / "model", "dataset": folder / data, "output_dir": folder / name, "add_version": False}
    flags |= {"max_steps": 4, "logging_steps": 1, "lora_dropout": 0, "learning_rate": 0.003, "tile_size": 256}
    line = [*words.split(), *(f"--{flag}={value}" for flag, value in flags.items())]
    if "--sequence_parallel_size" in line:  # its ranks would print into the report
        subprocess.run([sys.executable, "-m", "longspan", *line], stdout=sys.stderr, check=True)
    else:
        command(*line)
    return [line["loss"] for line in read_log(folder / name)]


def check_dpo(folder: Path) -> bool:
    """An adapter starts as its reference, so the first loss is ln 2."""
    write_jsonl(folder / "pairs.jsonl", [chat(QUESTION, ANSWER) | {"rejected_response": "Never."}])
    ours, theirs = (losses_of(folder, x, f"rlhf --engine {x}", "pairs.jsonl") for x in ("tiled", "stock"))
    drift = max(abs(x - y) for x, y in zip(ours, theirs, strict=True))
    passes = abs(ours[0] - math.log(2)) < MOST_DRIFT and ours[-1] < ours[0] - 2 * MOST_DRIFT and drift < MOST_DRIFT
    said = f"DPO: the loss goes from {ours[0]:.3f} to {ours[-1]:.3f}, within {drift:.1e} of the stock engine's."
    print(f"\n{said} Passes: {'yes' if passes else 'NO'}.")
    return passes


def check_commands(folder: Path) -> int:
    tuners = ["lora", "qlora"] if find_spec("bitsandbytes") else ["lora"]
    print(f"| Tuner | Loss | Resumed loss differs by | Reply (taught: {ANSWER}) | Passes |\n|---|--:|--:|---|---|")
    passes = [*(check(folder, tuner) for tuner in tuners), check_dpo(folder)]
    if "qlora" not in tuners:
        print("\nQLoRA did not run: bitsandbytes is missing.")
    return FAILED if not all(passes) else PASSED if "qlora" in tuners else INCOMPLETE


def check_ranks(folder: Path) -> int:
    """One job has NCCL's exchange, its sums, sharded weights and a checkpoint in shares."""
    if torch.cuda.device_count() < 2:
        print("This part needs two GPUs.")
        return NOT_APPLICABLE
    wanted = losses_of(folder, "one", "sft")
    found = losses_of(folder, "two", "sft --sequence_parallel_size 2 --shard full")
    drift = max(abs(x - y) for x, y in zip(found, wanted, strict=True))
    print(f"On two ranks the loss goes from {found[0]:.3f} to {found[-1]:.3f}, within {drift:.1e} of one rank's.")
    return PASSED if drift < MOST_DRIFT and found[-1] < found[0] - 2 * MOST_DRIFT else FAILED


def main(part: str = "commands") -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / "tiny")).save_pretrained(folder / "model")
        byte_tokenizer().save_pretrained(folder / "model")
        write_jsonl(folder / "rows.jsonl", [chat(QUESTION, ANSWER)])
        return check_ranks(folder) if part == "ranks" else check_commands(folder)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
