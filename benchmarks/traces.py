"""Qwen2.5-7B on a GPU, by tracing the engine's allocations for every tile of the row, beside what `plan` predicts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longspan.sizing.estimate import Estimator

GIB = 2**30
OPTIONS = {"model": Path(__file__).parent / "shapes/qwen2.5-7b", "lora_rank": 64, "tile_size": 4096, "offload": "cpu"}
# Tuner, tokens, whether K/V are streamed, layers traced (None: all), and the most GiB.
CASES = [
    ("lora", 32768, False, None, 20),
    ("qlora", 32768, False, None, 12),
    ("qlora", 2**20, False, 2, 24),
    ("qlora", 2**17, True, 2, 24),
    ("qlora", 2**20, True, 2, 24),
]
MOST_GROWTH = 1024  # bytes a token between the last two


def estimator_for(changes: dict[str, Any], capacity: int) -> "Estimator":
    """For a GPU of `capacity` bytes, on a host with room for all that is offloaded."""
    # Not at the top: the other parts measure processes that are started from this one.
    from longspan.models.blueprint import make_blueprint
    from longspan.models.placement import choose_placement
    from longspan.options.resolve import check_values, complete
    from longspan.sizing.estimate import Estimator
    from longspan.sizing.machine import Machine

    options = complete(check_values(OPTIONS | changes), needs_data=False)
    machine = Machine(False, capacity, capacity, 0, float("inf"), 0, {})
    return Estimator(make_blueprint(options, choose_placement("bfloat16", device_type="cuda")), machine)


def traces() -> Iterator[str]:
    from longspan.engine.planner.trace import trace
    from longspan.sizing.timing import Clock

    yield "| Tuner | Tokens | K/V | Traced (GiB) | `plan` (GiB) | Host (GiB) | Row (s) | Stock model (GiB) |"
    yield "|---|--:|---|--:|--:|--:|--:|--:|"
    peaks = []
    for tuner, tokens, streamed, depth, most in CASES:
        estimator = estimator_for({"tuner_type": tuner, "stream_kv": streamed}, 80 * GIB)
        planned = estimator.at(tokens)
        assert planned.choice
        peaks.append(estimator.weights.device + trace(estimator.spec, planned.choice.plan, tokens, depth).peak)
        sizes = " | ".join(f"{size / GIB:,.1f}" for size in (peaks[-1], planned.device, planned.host))
        seconds, stock = (
            Clock(estimator, planned.choice, tokens).call(tokens).seconds,
            estimator.stock(tokens).device / GIB,
        )
        place = "streamed" if streamed else "on the device"
        yield f"| {tuner} | {tokens:,} | {place} | {sizes} | {seconds:,.0f} | {stock:,.0f} |"
        if peaks[-1] > most * GIB:
            yield f"Missed target: at most {most} GiB"
    growth = (peaks[-1] - peaks[-2]) / (CASES[-1][1] - CASES[-2][1])
    yield f"\nGrowth per token with streamed K/V: {growth:.0f} bytes."
    if growth >= MOST_GROWTH:
        yield f"Missed target: under {MOST_GROWTH} bytes a token"
