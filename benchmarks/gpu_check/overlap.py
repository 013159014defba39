"""The exchange between ranks in groups of heads, against the plain exchange: gradients and the time of a step."""

import sys
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import longspan
from benchmarks.gpu_check import FAILED, NOT_APPLICABLE, PASSED
from benchmarks.gpu_check.machine import IS_REAL, TILE
from benchmarks.gpu_check.model import build
from longspan.attention.check import MARGIN
from longspan.engine.prepare import engine_of
from longspan.engine.tiled.overlap import CANDIDATES
from tests.ranks import in_group

LAYERS, MOST_RANKS = 2, 4
TILES, TIMED_STEPS = ((1, 4), 3) if IS_REAL else ((1,), 1)  # tiles in a row
# Between the gradients of two runs in half precision that add up in another order. A lost transfer gives about 1.
MOST_DIFFERENCE = 0.03


class Result(NamedTuple):
    tokens: int
    groups: int | None  # None is auto
    chosen: int  # the number that auto chose
    seconds: float
    difference: float  # of the gradient from the plain exchange's, relative to its size


def step(model: Any, ids: torch.Tensor) -> tuple[float, torch.Tensor]:
    model.zero_grad()
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, torch.cat([x.grad.flatten().float() for x in model.parameters() if x.requires_grad])


def on_rank(device: torch.device) -> list[Result]:
    """The vocabulary is small, so that the layers take as large a share of the step as in the whole model."""
    model = build(num_hidden_layers=LAYERS, layer_types=["full_attention"] * LAYERS, vocab_size=1024).to(device)
    results, plain = [], torch.empty(0)
    for tokens in (tiles * TILE * dist.get_world_size() for tiles in TILES):
        ids = torch.randint(1024, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
        for groups in (*CANDIDATES, None):
            longspan.prepare(model, TILE, group=dist.group.WORLD, overlap_groups=groups)
            _, gradient = step(model, ids)  # which also checks the kernels, and builds their plans
            plain = gradient if groups == 1 else plain
            seconds = min(step(model, ids)[0] for _ in range(TIMED_STEPS))
            chosen = max(engine_of(model).parallelism.overlap_groups.values(), default=1)
            results.append(Result(tokens, groups, chosen, seconds, float((gradient - plain).norm() / plain.norm())))
    return results


def main() -> int:
    if (ranks := min(torch.cuda.device_count(), MOST_RANKS)) < 2:
        print("This part needs two GPUs.")
        return NOT_APPLICABLE
    print(f"{LAYERS} layers on {ranks} ranks.\n")
    print(
        "| Tokens | Groups of heads | Step (s) | Speed-up | Gradient differs by | Passes |\n|--:|---|--:|--:|--:|---|"
    )
    results, verdicts = in_group(ranks, on_rank)[0], []
    plain = {x.tokens: x.seconds for x in results if x.groups == 1}
    for tokens, groups, chosen, seconds, difference in results:
        speed_up = plain[tokens] / seconds
        loses_by_default = IS_REAL and groups is None and chosen > 1 and speed_up < MARGIN
        verdicts.append(difference < MOST_DIFFERENCE and not loses_by_default)
        cells = groups or f"auto: {chosen}", f"{seconds:.3f}", f"{speed_up:.2f}x", f"{difference:.1e}"
        print(f"| {tokens:,} | {' | '.join(map(str, cells))} | {'yes' if verdicts[-1] else 'NO'} |")
    return PASSED if all(verdicts) else FAILED


if __name__ == "__main__":
    sys.exit(main())
