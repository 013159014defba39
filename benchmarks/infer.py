"""Generation against stock `generate`: time and memory on the bench shape, and replies on real weights."""

import json
import multiprocessing
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.memory import Bench, run_command, run_parts
from longspan.commands.cli import HUGE_PAGES

LENGTH, NEW_TOKENS = 16384, 128
MOST_WAIT, MOST_MEMORY, LEAST_SPEED = 1.05, 0.5, 0.9
REAL, PROMPTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20


def generate(folder: str, engine: str) -> tuple[float, float, float, str]:
    """Seconds to the first token, tokens/s after it, peak MiB above the loaded and warmed-up model, and the reply."""
    import psutil
    import torch

    from longspan.evaluation.loaded import load
    from longspan.evaluation.reply import Sampling, reply
    from longspan.evaluation.trained import find_trained
    from longspan.launch.world import World
    from longspan.options.schema import SftOptions
    from longspan.utils.devices import peak_memory, unfragmented

    loaded = load(find_trained("infer", None, SftOptions(model=folder, engine=engine, tile_size=1024)), World())
    cpu, ids = torch.device("cpu"), random.Random(0).choices(range(1, loaded.lm.config.vocab_size), k=LENGTH)
    sum(x.sum() for x in loaded.lm.parameters())  # so that all of the mapped file is resident
    reply(loaded, [0] * 8, Sampling(2))
    before = psutil.Process().memory_info().rss
    with unfragmented(cpu if loaded.decoder else torch.device("meta")):
        found = reply(loaded, ids, Sampling(NEW_TOKENS))
    return found.first_token_seconds, found.tokens_per_second, (peak_memory(cpu) - before) / 2**20, found.response


def speed(bench: Bench) -> Iterator[str]:
    yield "| Engine | First token (s) | Decoding (tokens/s) | Above the model (MiB) |\n|---|--:|--:|--:|"
    folder, found = bench.flags("bench", 1, "")[1], {}
    for engine in ("tiled", "stock"):
        variables = bench.variables(CUDA_VISIBLE_DEVICES="", **{HUGE_PAGES: str(int(engine == "tiled"))})
        with variables, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found[engine] = pool.submit(generate, folder, engine).result()
        yield "| {} | {:.1f} | {:.1f} | {:,.0f} |".format(engine, *found[engine])
    wait, rate, memory = (ours / theirs for ours, theirs in zip(found["tiled"][:3], found["stock"][:3], strict=True))
    yield f"| ratio | {wait:.2f} | {rate:.2f} | {memory:.2f} |"
    if wait > MOST_WAIT or rate < LEAST_SPEED or memory > MOST_MEMORY or found["tiled"][3] != found["stock"][3]:
        yield f"Missed target: the same reply, at ratios within {MOST_WAIT}, {LEAST_SPEED} and {MOST_MEMORY}"


def replies(bench: Bench) -> Iterator[str]:
    """Needle prompts, because their replies depend on all of a long prompt."""
    lengths = [str(1000 + 500 * index) for index in range(PROMPTS // 5)]
    folder = Path(bench.scratch, "replies")
    flags = ["--model", REAL, "--compare", "stock", "--tile_size", "512", "--needle_lengths", *lengths]
    run_command("eval", *flags, "--max_new_tokens", "24", "--output_dir", str(folder))
    result: dict[str, Any] = json.loads((folder / "eval.json").read_text())
    same = round(result["agreement"] * PROMPTS)
    yield f"{same} of {PROMPTS} replies to prompts of {lengths[0]} to {lengths[-1]} tokens are stock `generate`'s."
    if same < PROMPTS:
        yield "Missed target: all replies the same"


if __name__ == "__main__":
    sys.exit(run_parts({"speed": speed, "replies": replies}, __doc__))
