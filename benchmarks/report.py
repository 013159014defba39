"""From measurements to a table, a plot and a verdict on the targets."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.systems import SYSTEMS

# The target, as ratios to ALST in one run, and the setting that it is for.
TARGET_SETTING = {"device": "cpu", "shape": "bench", "tile_size": 1024}
TARGET_LENGTH, LEAST_SPEED, MOST_MEMORY = 16384, 1.15, 0.8
LOSS_TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2}


class Measurement(NamedTuple):
    system: str
    length: int
    seconds: float = 0.0
    peak_mib: float = 0.0
    loss: float = 0.0
    failure: str | None = None
    comm_share: float | None = None


def problems(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    """Crashes, systems that did not compute the same loss, and missed targets."""
    return faults(measurements, setting) + _missed_targets(measurements, setting)


def faults(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    """Crashes, and losses that are not longspan's. A peer that runs out of memory is a result, not a fault."""
    found = []
    for each in measurements:
        name, ours = f"{each.system} at {each.length:,} tokens", finished(measurements, "longspan", each.length)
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
    ours, alst = (finished(measurements, system, TARGET_LENGTH) for system in ("longspan", "alst"))
    if not (ours and alst and TARGET_SETTING.items() <= setting.items()):
        return []
    found, name = [], f"alst at {TARGET_LENGTH:,} tokens"
    if alst.seconds / ours.seconds < LEAST_SPEED:
        found.append(f"Missed target: at least {LEAST_SPEED} times the speed of {name}")
    if ours.peak_mib / alst.peak_mib > MOST_MEMORY:
        found.append(f"Missed target: at most {MOST_MEMORY} of the memory of {name}")
    return found


def _table(measurements: list[Measurement]) -> str:
    lines = [
        "| Tokens | System | Step (s) | Peak (MiB) | Loss | longspan's speed | longspan's memory |",
        "|--:|---|--:|--:|--:|--:|--:|",
    ]
    for each in measurements:
        cells = [each.failure] if each.failure else [f"{each.seconds:.1f}", f"{each.peak_mib:,.0f}", f"{each.loss:.4f}"]
        ours = finished(measurements, "longspan", each.length)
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
            axes.plot(*zip(*points, strict=True), marker="o", label=label)
    memory = "resident" if setting["device"] == "cpu" else "allocated"
    axes.set(xlabel="Tokens per row", ylabel=f"Peak {memory} memory (GiB)", xticks=setting["lengths"], ylim=(0, None))
    axes.set_title(f"{Path(setting['shape']).name} shape, measured on {setting['hardware']}")
    axes.legend()
    figure.savefig(path, dpi=110)
