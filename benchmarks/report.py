"""From measurements to a table, a plot and a verdict on the targets."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.systems import SYSTEMS


class Target(NamedTuple):
    """Ratios to a peer in one run, on a CPU and the bench shape."""

    system: str
    peer: str
    length: int
    labelled: float
    least_speed: float
    most_memory: float = math.inf


TARGETS = [
    Target("longspan", "alst", 16384, 1, 1.15, 0.8),
    Target("longspan-small", "alst", 16384, 1, 1.4, 1),
    Target("longspan-8GiB", "alst", 16384, 1, 1.6),
    Target("longspan-auto", "plain", 512, 1, 1 / 1.05),
    *(Target("longspan-auto", peer, 16384, 0.05, 1) for peer in ("alst", "stock", "trl")),
]
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2}


class Measurement(NamedTuple):
    system: str
    length: int
    seconds: float = 0.0
    peak_mib: float = 0.0
    loss: float = 0.0
    failure: str | None = None
    comm_share: float | None = None
    rounds: tuple[float, ...] = ()  # each one's seconds


def problems(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    """Crashes, systems that did not compute the same loss, and missed targets."""
    return faults(measurements, setting) + _missed_targets(measurements, setting)


def faults(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    """Crashes, and losses that are not longspan's. A peer that runs out of memory is a result, not a fault."""
    found = []
    for each in measurements:
        name, ours = f"{each.system} at {each.length:,} tokens", _ours(measurements, each.length)
        if each.failure and (each.failure != "out of memory" or each.system.startswith("longspan")):
            found.append(f"{name} failed: {each.failure}")
        if each.failure or ours is None:
            continue
        if not abs(each.loss - ours.loss) <= LOSS_TOLERANCE[setting["dtype"]]:
            found.append(f"{name} has loss {each.loss:.4f}, and longspan {ours.loss:.4f}")
    return found


def write_report(measurements: list[Measurement], setting: dict[str, Any], folder: Path) -> str:
    """Write results.json, results.md and memory.png, and return the table."""
    table = _table(measurements)
    write_results(measurements, setting, table, folder)
    _plot(measurements, setting, folder / "memory.png")
    return table


def write_results(measurements: list[Measurement], setting: dict[str, Any], table: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {"setting": setting, "measurements": [each._asdict() for each in measurements]}
    (folder / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    described = ", ".join(f"{name} {value}" for name, value in setting.items())
    (folder / "results.md").write_text(f"Measured with {described}.\n\n{table}\n")


def finished(measurements: list[Measurement], system: str, length: int) -> Measurement | None:
    return next((m for m in measurements if (m.system, m.length, m.failure) == (system, length, None)), None)


def _missed_targets(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    found = []
    for system, peer, length, labelled, speed, memory in TARGETS:
        ours, theirs = (finished(measurements, each, length) for each in (system, peer))
        if ours and theirs and {"device": "cpu", "shape": "bench", "labelled": labelled}.items() <= setting.items():
            name = f"{peer} at {length:,} tokens, for {system}"
            if theirs.seconds / ours.seconds < speed:
                found.append(f"Missed target: at least {speed:.2f} times the speed of {name}")
            if ours.peak_mib / theirs.peak_mib > memory:
                found.append(f"Missed target: at most {memory} of the memory of {name}")
    return found


def _ours(measurements: list[Measurement], length: int) -> Measurement | None:
    """The first of longspan's settings, which the others are compared with."""
    return next(
        (m for m in measurements if m.system.startswith("longspan") and m.length == length and not m.failure), None
    )


def _table(measurements: list[Measurement]) -> str:
    lines = [
        "| Tokens | System | Step (s) | Peak (MiB) | Loss | longspan's speed | longspan's memory |",
        "|--:|---|--:|--:|--:|--:|--:|",
    ]
    for each in measurements:
        cells = [each.failure] if each.failure else [f"{each.seconds:.3g}", f"{each.peak_mib:,.0f}", f"{each.loss:.4f}"]
        if len(each.rounds) > 1:
            cells[0] += f" ({min(each.rounds):.3g} to {max(each.rounds):.3g})"
        ours = _ours(measurements, each.length)
        if ours and ours is not each and not each.failure:
            cells += [f"{each.seconds / ours.seconds:.2f}x", f"{ours.peak_mib / each.peak_mib:.2f}x"]
        cells += [""] * (5 - len(cells))
        lines.append(f"| {each.length:,} | {SYSTEMS[each.system][0]} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _plot(measurements: list[Measurement], setting: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for system, (label, _) in SYSTEMS.items():
        points = [(m.length, m.peak_mib / 1024) for m in measurements if m.system == system and not m.failure]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=label.replace("`", ""))
    memory = "resident" if setting["device"] == "cpu" else "allocated"
    axes.set(xlabel="Tokens per row", ylabel=f"Peak {memory} memory (GiB)", xticks=setting["lengths"], ylim=(0, None))
    axes.set_title(f"{Path(setting['shape']).name} shape, measured on {setting['hardware']}")
    axes.legend()
    figure.savefig(path, dpi=110)
