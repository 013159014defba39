"""Shows the results of `eval` as tables and plots."""

from pathlib import Path
from typing import Any

from longspan.utils.terminal import Terminal

# Table label -> (the task that holds the figure, or None for the top level; the figure's key; its format).
_FIGURES = {
    "loss": (None, "loss", "{:.4f}"),
    "perplexity": (None, "perplexity", "{:,.2f}"),
    "answers scored": ("answers", "rows_scored", "{:,}"),
    "exact match": ("answers", "exact_match", "{:.1%}"),
    "F1": ("answers", "f1", "{:.1%}"),
    "needles found": ("needle", "accuracy", "{:.1%}"),
    "first token, mean": (None, "first_token_seconds", "{:.2f} s"),
}


def show_tables(terminal: Terminal, result: dict[str, Any]) -> None:
    models = _models(result)
    labels, rows = [_label(each, result) for each in models], []
    if "rows" in result:
        seen = [each.get("rows_trained_on") for each in models]
        rows.append(["rows", *(f"{each.get('rows', 0):,}" for each in models)])
        rows.append(["of them trained on", *("not recorded" if count is None else f"{count:,}" for count in seen)])
    for name, (task, key, form) in _FIGURES.items():
        values = [(each.get(task, {}) if task else each).get(key) for each in models]
        rows += [[name, *map(form.format, values)]] if None not in values else []
    for name in result["by_set"] if len(result.get("by_set", ())) > 1 else ():
        losses = [each.get("by_set", {}).get(name, {}).get("loss") for each in models]
        rows += [[f"loss on {name}", *map("{:.4f}".format, losses)]] if None not in losses else []
    if "agreement" in result:
        rows.append(["same reply", "", f"{result['agreement']:.1%}"])
    terminal.table(["", *labels], rows)
    for each, label in zip(models, labels, strict=True):
        if "by_position" in each:
            rows = [
                [f"{x['from']:,} to {x['to']:,}", f"{x['tokens']:,}", f"{x['loss']:.4f}"] for x in each["by_position"]
            ]
            terminal.table([f"{label}: position", "tokens", "loss"], rows)
        if needle := each.get("needle"):
            rows = [
                [f"{depth:.0%}", *map("{:.0%}".format, row)]
                for depth, row in zip(needle["depths"], needle["grid"], strict=True)
            ]
            terminal.table([f"{label}: depth \\ tokens", *map("{:,}".format, needle["lengths"])], rows)


def draw_plots(result: dict[str, Any], folder: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = _models(result)
    with rc_context({"text.parse_math": False}):  # a folder's name may have dollar signs
        if "by_position" in result:
            axes = (figure := Figure(figsize=(6.4, 3.6), layout="constrained")).subplots()
            for each in models:
                points = [((x["from"] + x["to"]) / 2, x["loss"]) for x in each["by_position"]]
                axes.plot(*zip(*points, strict=True), marker="o", label=_label(each, result))
            axes.set(xlabel="Position in the row (tokens)", ylabel="Loss", title="Loss by position", ylim=(0, None))
            axes.legend()
            figure.savefig(folder / "loss_by_position.png", dpi=110)
        if "needle" in result:
            figure = Figure(figsize=(1.4 + 3.8 * len(models), 3.6), layout="constrained")
            for axes, each in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
                image = _draw_needles(axes, each["needle"], _label(each, result))
            figure.colorbar(image, label="Share of needles found")
            figure.savefig(folder / "needle.png", dpi=110)


def _draw_needles(axes: Any, needle: dict[str, Any], title: str) -> Any:
    axes.set(xlabel="Prompt (tokens)", ylabel="Depth of the needle", title=title)
    axes.set_xticks(range(len(needle["lengths"])), map("{:,}".format, needle["lengths"]))
    axes.set_yticks(range(len(needle["depths"])), map("{:.0%}".format, needle["depths"]))
    for y, row in enumerate(needle["grid"]):
        for x, share in enumerate(row):
            axes.text(x, y, f"{share:.0%}", ha="center", va="center", color="black" if share > 0.6 else "white")
    return axes.imshow(needle["grid"], vmin=0, vmax=1, cmap="viridis", aspect="auto")


def _models(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [result, result["compared"]] if "compared" in result else [result]


def _label(model: dict[str, Any], result: dict[str, Any]) -> str:
    """A short name for `model`: the fewest trailing parts of its path that tell the compared models apart."""
    paths = [Path(each["model"]).parts for each in _models(result)]
    count = next((n for n in range(1, max(map(len, paths))) if len({x[-n:] for x in paths}) == len(paths)), 99)
    return str(Path(*Path(model["model"]).parts[-count:]))
