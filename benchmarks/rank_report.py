"""From measurements on several ranks to a table and a verdict on the targets."""

from typing import Any

from benchmarks.rank_systems import BASELINE, SYSTEMS
from benchmarks.report import Measurement, finished

# The targets, against one rank in the same run, and the setting that they are for.
TARGET_SETTING = {"device": "cpu", "shape": "bench", "dtype": "float32", "lora_rank": 8, "tile_size": 1024, "ranks": 2}
TARGET_LENGTH, LEAST_SPEED_UP, MOST_COMM_SHARE = 8192, 1.75, 0.08


def missed_targets(measurements: list[Measurement], setting: dict[str, Any]) -> list[str]:
    one, several = (finished(measurements, system, TARGET_LENGTH) for system in (BASELINE, "longspan-ranks"))
    if not (several and TARGET_SETTING.items() <= setting.items()):
        return []
    found, where = [], f"on {setting['ranks']} ranks at {TARGET_LENGTH:,} tokens"
    if one and one.seconds / several.seconds < LEAST_SPEED_UP:
        found.append(f"Missed target: at least {LEAST_SPEED_UP} times the speed of one rank {where}")
    if several.comm_share is None or several.comm_share >= MOST_COMM_SHARE:
        found.append(f"Missed target: comm_share under {MOST_COMM_SHARE} {where}")
    return found


def make_table(measurements: list[Measurement], ranks: int) -> str:
    lines = [
        "| Tokens | System | Ranks | Step (s) | Speed-up | Peak per rank (MiB) | Loss | `comm_share` |",
        "|--:|---|--:|--:|--:|--:|--:|--:|",
    ]
    for each in measurements:
        cells = [f"{each.length:,}", SYSTEMS[each.system][0], str(1 if each.system == BASELINE else ranks)]
        cells += _figures(each, finished(measurements, BASELINE, each.length))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _figures(each: Measurement, one: Measurement | None) -> list[str]:
    if each.failure:
        return [each.failure, "", "", "", ""]
    speed_up = f"{one.seconds / each.seconds:.2f}x" if one else ""
    comm_share = "" if each.comm_share is None else f"{each.comm_share:.3f}"
    return [f"{each.seconds:.1f}", speed_up, f"{each.peak_mib:,.0f}", f"{each.loss:.4f}", comm_share]
