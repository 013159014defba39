"""Memory on a GPU, by tracing: Qwen2.5-7B's every tile beside what `plan` predicts, and long rows on a desktop."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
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
# Shape, tokens, GiB of CPU memory and further flags, for QLoRA on an RTX 4090.
DESKTOPS: list[tuple[str, int, int, dict[str, Any]]] = [
    ("qwen3.5-9b", 2**18, 32, {}),
    ("qwen3.5-27b", 2**18, 64, {"offload_weights": True}),
    ("qwen2.5-7b", 2**20, 96, {"rope_scaling": "yarn"}),
]
MOST_ARITHMETIC = 1.4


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


def desktops() -> Iterator[str]:
    import longspan

    yield "| Model | Tokens | Host | Host used (GiB) | Inputs held | Arithmetic | Disk (GiB) |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for shape, tokens, host, more in DESKTOPS:
        flags = {"tuner_type": "qlora", "gpu": "rtx4090", "max_length": tokens, "host_memory": f"{host}GiB"} | more
        with redirect_stdout(io.StringIO()):
            plan = longspan.plan(model=Path(__file__).parent / "shapes" / shape, **flags)
        found = f"{plan['host_gib']:.1f} | {plan['settings']['keep_inputs']} | {plan['arithmetic']:.2f}"
        yield f"| {shape} | {tokens:,} | {host} GiB | {found} | {plan['disk_gib']:.0f} |"
        if not plan["fits"] or plan["disk_gib"] or plan["arithmetic"] > MOST_ARITHMETIC:
            yield f"Missed target: no disk, and at most {MOST_ARITHMETIC} times the arithmetic"
