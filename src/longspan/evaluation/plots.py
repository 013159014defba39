"""The plots of `eval`."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from longspan.evaluation.differences import Result, is_share
from longspan.evaluation.tables import labels, models, title
from longspan.utils.text import printable


class Plot(NamedTuple):
    file: str
    description: str
    png: bytes


def draw_plots(result: Result) -> Iterator[Plot]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    plots = (
        (result.get("answers", {}).get("by_length"), "score_by_length.png", "Main score by length", _draw_scores),
        (result.get("by_position"), "loss_by_position.png", "Loss by position", _draw_losses),
        (result.get("needle"), "needle.png", "Needles found, by length and depth", _draw_needles),
    )
    named = dict(zip(map(printable, labels(result)), models(result), strict=True))
    for is_measured, file, description, draw in plots:
        if is_measured:
            with rc_context({"text.parse_math": False}):  # a folder's name may have dollar signs
                draw(figure := Figure(figsize=(6.4, 3.6), layout="constrained"), named)
                figure.savefig(png := BytesIO(), dpi=110)
            yield Plot(file, description, png.getvalue())


def _draw_scores(figure: Any, named: dict[str, Result]) -> None:
    axes, first, bars = figure.subplots(), next(iter(named.values()))["answers"], []
    bins, name, width = first["by_length"], first["main_metric"], 0.7 / len(named)
    for at, each in enumerate(named.values()):
        scores = {x["to"]: x["main_score"] for x in each["answers"]["by_length"]}
        places = np.arange(len(bins)) + (at - (len(named) - 1) / 2) * width
        bars.append(axes.bar(places, [scores.get(x["to"], np.nan) for x in bins], width))
        axes.bar_label(bars[-1], fmt="{:.0%}" if is_share(name) else "{:.3g}", fontsize=8)
    axes.set_xticks(range(len(bins)), [f"{x['to']:,}" for x in bins])
    axes.set(xlabel="Prompt (up to so many tokens)", ylabel=title(name), title="Main score by length")
    axes.set_xlim(-1, len(bins))
    if is_share(name):
        axes.set_ylim(0, 1.08)
        axes.yaxis.set_major_formatter("{x:.0%}")
    figure.legend(bars, list(named), loc="outside lower center", ncols=2, frameon=False)


def _draw_losses(figure: Any, named: dict[str, Result]) -> None:
    axes, lines = figure.subplots(), []
    for each in named.values():
        points = [((x["from"] + x["to"]) / 2, x["loss"]) for x in each["by_position"]]
        lines += axes.plot(*zip(*points, strict=True), marker="o")
    axes.set(xlabel="Position in the row (tokens)", ylabel="Loss", title="Loss by position", ylim=(0, None))
    figure.legend(lines, list(named), loc="outside lower center", ncols=2, frameon=False)


def _draw_needles(figure: Any, named: dict[str, Result]) -> None:
    figure.set_figwidth(1.4 + 3.8 * len(named))
    for axes, (label, each) in zip(figure.subplots(1, len(named), squeeze=False)[0], named.items(), strict=True):
        needle = each["needle"]
        axes.set(xlabel="Prompt (tokens)", ylabel="Depth of the needle", title=label)
        axes.set_xticks(range(len(needle["lengths"])), map("{:,}".format, needle["lengths"]))
        axes.set_yticks(range(len(needle["depths"])), map("{:.0%}".format, needle["depths"]))
        for y, row in enumerate(needle["grid"]):
            for x, share in enumerate(row):
                axes.text(x, y, f"{share:.0%}", ha="center", va="center", color="black" if share > 0.6 else "white")
        image = axes.imshow(needle["grid"], vmin=0, vmax=1, cmap="viridis", aspect="auto")
    figure.colorbar(image, label="Share of needles found")
