"""Bars as plain HTML and curves as SVG, which need no script and redraw without flicker."""

import io
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Point = tuple[float, float]

BLUE, ORANGE = "#3b82f6", "#f59e0b"
OTHER_COLOURS = ("#16a34a", "#db2777", "#9333ea", "#ea580c", "#78716c")


class Line(NamedTuple):
    points: tuple[Point, ...]
    colour: str
    is_dashed: bool = False


class Bar(NamedTuple):
    label: str
    size: float
    caption: str
    is_over: bool = False


def bars(rows: Sequence[Bar], limit: float | None = None) -> Markup:
    """Draw horizontal bars on a common scale, with a vertical line at `limit`."""
    scale = 100 / (max(limit or 0, *(row.size for row in rows)) or 1)
    line = Markup('<i class="limit" style="left:{:.1f}%"></i>').format(limit * scale) if limit else ""
    template = Markup('<div>{}</div><div class="track"><i class="{}" style="width:{:.1f}%"></i>{}</div><div>{}</div>')
    cells = (template.format(x.label, "over" if x.is_over else "fill", x.size * scale, line, x.caption) for x in rows)
    return Markup('<div class="bars">{}</div>').format(Markup().join(cells))


def legend(colours: Mapping[str, str]) -> Markup:
    keys = (Markup('<span><i style="background:{1}"></i>{0}</span>').format(*each) for each in colours.items())
    return Markup('<p class="legend">{}</p>').format(Markup().join(keys))


def curve(title: str, lines: Sequence[Line], from_zero: bool = True) -> Markup:
    """Draw values against the training step. The caption has the last value of the first line, which must have one."""
    value = lines[0].points[-1][1]
    latest = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    plot = _plot(tuple(lines), from_zero)
    return Markup("<figure><figcaption>{} <b>{}</b></figcaption>{}</figure>").format(title, latest, plot)


@lru_cache(16)  # the page polls every few seconds, usually more often than the points change
def _plot(lines: tuple[Line, ...], from_zero: bool) -> Markup:
    """Draw the curves as SVG. It contains no user text, so it needs no escaping. The greys suit both page themes."""
    figure = Figure(figsize=(5, 2.15))
    axes = figure.add_axes((0.14, 0.12, 0.82, 0.8), frame_on=False)
    for points, colour, is_dashed in (line for line in lines if line.points):
        steps, values = zip(*points, strict=True)
        style = "o--" if is_dashed else "o-"
        axes.plot(steps, values, style, color=colour, markersize=4, markevery=[-1], clip_on=False)
    if from_zero:
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.tick_params(length=0, labelcolor="#808080")
    axes.grid(axis="y", color="#80808040")
    picture = io.StringIO()
    figure.savefig(
        picture, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = picture.getvalue()
    return Markup(svg[svg.index("<svg") :])
