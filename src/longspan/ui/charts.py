"""Bars and curves as plain HTML and SVG, which need no script and redraw without flicker."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

Point = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 388, 12, 150  # of the plot, in a picture of 400 x 172
_MOST_POINTS = 600


class Bar(NamedTuple):
    label: str
    size: float
    caption: str
    is_over: bool = False


def bars(rows: Sequence[Bar], limit: float | None = None) -> Markup:
    """On one scale, with a line at `limit`."""
    scale = 100 / (max(limit or 0, *(row.size for row in rows)) or 1)
    line = Markup('<i class="limit" style="left:{:.1f}%"></i>').format(limit * scale) if limit else ""
    template = Markup('<div>{}</div><div class="track"><i class="{}" style="width:{:.1f}%"></i>{}</div><div>{}</div>')
    cells = (template.format(x.label, "over" if x.is_over else "fill", x.size * scale, line, x.caption) for x in rows)
    return Markup('<div class="bars">{}</div>').format(Markup().join(cells))


def curve(title: str, main: Sequence[Point], second: Sequence[Point] = (), from_zero: bool = True) -> Markup:
    """Values by step. `main` must have a point."""
    steps, values = zip(*main, *second, strict=True)
    first, last = min(steps), max(steps)
    low, high = 0 if from_zero else min(values), max(values)

    def x_of(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first or 1)

    def y_of(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low or 1)

    parts = []
    for value in {low, (low + high) / 2, high}:
        grid = Markup('<path class="grid" d="M{0} {2:.1f}H{1}"/><text x="{0}" dx="-6" y="{2:.1f}" dy="4">{3}</text>')
        parts.append(grid.format(_LEFT, _RIGHT, y_of(value), _number(value)))
    for step in {first, (first + last) // 2, last}:
        parts.append(Markup('<text x="{:.1f}" dx="6" y="168">{:,.0f}</text>').format(x_of(step), step))
    for name, points in (("main", main), ("second", second)):
        if places := [f"{x_of(step):.1f} {y_of(value):.1f}" for step, value in _thinned(points)]:
            line = Markup('<path class="{0}" d="M{1}"/><path class="{0} dot" d="M{2}h0"/>')
            parts.append(line.format(name, "L".join(places), places[-1]))
    figure = Markup('<figure><figcaption>{} <b>{}</b></figcaption><svg viewBox="0 0 400 172">{}</svg></figure>')
    return figure.format(title, _number(main[-1][1]), Markup().join(sorted(parts)))


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Both ends, and the lowest and highest of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = (pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max))
    return sorted({*points[:1], *extremes, *points[-1:]})


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
