"""The results of `eval` as tables and as one sentence, for both the terminal and the report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longspan.evaluation.answers import JUDGE, MIXED
from longspan.evaluation.differences import FEWEST, Result, is_share
from longspan.utils.text import counted

_TITLES = {
    "answer_match": "answer match",
    "choice": "right option",
    "tool_calls": "right tool calls",
    "rouge_l": "ROUGE-L",
    "tool_names": "right tool names",
    "contains": "contains the answer",
    "exact_match": "exact match",
    "f1": "F1",
    "needle": "needles found",
    JUDGE: "right, by the judge",
    MIXED: "each row's own score",
}


class Table(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]
    is_detail: bool = False  # the report folds it away, since a plot shows the same


def tables(result: Result) -> list[Table]:
    found = [_figures(result), _differences(result), _by_length(result), *_by_position(result), *_needles(result)]
    return [table for table in found if table.rows]


def headline(result: Result) -> str | None:
    """Say whether the first model is better by the main score, and name any other score in which it is worse."""
    if not result.get("differences"):
        return None
    (name, found), *_ = result["differences"].items()
    (first, second), low, high = labels(result), found["low"], found["high"]
    fewest = f"{FEWEST} {'documents' if _on(found) else 'rows'}"
    opening = {
        "better": f"{first} is better than {second}",
        "worse": f"{first} is worse than {second}",
        "within noise": f"{first} differs from {second} by no more than the noise",
        "too few": f"{first} cannot be told from {second} with fewer than {fewest}",
    }[found["verdict"]]
    interval = "" if low is None else f", 95% interval {_gain(name, low)} to {_gain(name, high)}"
    change = f"{_gain(name, found['difference'])}{' points' * is_share(name)}{interval}"
    worse = [title(x) for x, each in result["differences"].items() if each["verdict"] == "worse" != found["verdict"]]
    warning = f" It is worse in {' and '.join(worse)}." if worse else ""
    warning += f" It was trained on {seen:,} of these rows." if (seen := result.get("rows_trained_on")) else ""
    return f"{opening}: {title(name)} {change}, over {counted(found['rows'], 'row')}{_on(found)}.{warning}"


def models(result: Result) -> list[Result]:
    return [result, result["compared"]] if "compared" in result else [result]


def labels(result: Result) -> list[str]:
    """Short names for the models: the fewest trailing parts of their paths that tell them apart."""
    paths = [Path(each["model"]).parts for each in models(result)]
    count = next((n for n in range(1, max(map(len, paths))) if len({x[-n:] for x in paths}) == len(paths)), 99)
    return [str(Path(*parts[-count:])) for parts in paths]


def title(name: str) -> str:
    return _TITLES.get(name, name)


def figure(name: str, value: float | None) -> str:
    return "none" if value is None else f"{value:.1%}" if is_share(name) else f"{value:,.4f}"


def _gain(name: str, value: float) -> str:
    return f"{100 * value:+z.1f}" if is_share(name) else f"{value:+z,.4f}"


def _on(found: Result) -> str:
    return f" on {found['documents']:,} documents" if 1 < found["documents"] < found["rows"] else ""


def _figures(result: Result) -> Table:
    both, rows = models(result), []

    def add(label: str, form: str, *keys: str) -> None:
        values = [_at(each, *keys) for each in both]
        if any(value is not None for value in values):
            rows.append([label, *("none" if value is None else form.format(value) for value in values)])

    if "rows" in result:
        seen = [each.get("rows_trained_on") for each in both]
        add("rows", "{:,}", "rows")
        rows.append(["of them trained on", *("not recorded" if count is None else f"{count:,}" for count in seen)])
    if answers := result.get("answers"):
        add("answers scored", "{:,}", "answers", "rows_scored")
        main = answers["main_metric"]
        for name in filter(None, dict.fromkeys([main, *answers["metrics"]])):
            key = "main_score" if name == MIXED else name
            count = sum(row.get(key) is not None for row in answers["replies"])
            remarks = ["main score"] * (name == main) + [counted(count, "row")] * (count != answers["rows_scored"])
            label = title(name) + (f" ({', '.join(remarks)})" if remarks else "")
            rows.append([label, *(figure(name, _at(each, "answers", key)) for each in both)])
    add("loss", "{:.4f}", "loss")
    add("perplexity", "{:,.2f}", "perplexity")
    for name in result["by_set"] if len(result.get("by_set", ())) > 1 else ():
        add(f"loss on {name}", "{:.4f}", "by_set", name, "loss")
    add(title("needle"), "{:.1%}", "needle", "accuracy")
    add("first token, mean", "{:.2f} s", "first_token_seconds")
    if "agreement" in result:
        rows.append(["same reply", "", f"{result['agreement']:.1%}"])
    return Table("Scores", ["", *labels(result)], rows)


def _differences(result: Result) -> Table:
    rows = [
        [
            title(name),
            f"{x['rows']:,}",
            _gain(name, x["difference"]),
            "none" if x["low"] is None else f"{_gain(name, x['low'])} to {_gain(name, x['high'])}",
            x["verdict"],
        ]
        for name, x in result.get("differences", {}).items()
    ]
    return Table(" minus ".join(labels(result)), ["", "rows", "difference", "95% interval", "verdict"], rows)


def _by_length(result: Result) -> Table:
    main = _at(result, "answers", "main_metric") or ""
    bins = [{x["to"]: x["main_score"] for x in _at(each, "answers", "by_length") or ()} for each in models(result)]
    rows = [
        [f"{x['from']:,} to {x['to']:,}", f"{x['rows']:,}", *(figure(main, each.get(x["to"])) for each in bins)]
        for x in _at(result, "answers", "by_length") or ()
    ]
    return Table(f"By length: {title(main)}", ["prompt tokens", "rows", *labels(result)], rows)


def _by_position(result: Result) -> Iterator[Table]:
    """One table for both models, unless their tokens differ."""
    found: dict[tuple[tuple[str, str], ...], dict[str, list[str]]] = {}
    for each, label in zip(models(result), labels(result), strict=True):
        bins = each.get("by_position", ())
        places = tuple((f"{x['from']:,} to {x['to']:,}", f"{x['tokens']:,}") for x in bins)
        found.setdefault(places, {})[label] = [f"{x['loss']:.4f}" for x in bins]
    for places, losses in found.items():
        rows = [[*place, *own] for place, *own in zip(places, *losses.values(), strict=True)]
        yield Table("Loss by position", ["position", "tokens", *losses], rows, True)


def _needles(result: Result) -> Iterator[Table]:
    for each, label in zip(models(result), labels(result), strict=True):
        if needle := each.get("needle"):
            grid = zip(needle["depths"], needle["grid"], strict=True)
            rows = [[f"{depth:.0%}", *map("{:.0%}".format, row)] for depth, row in grid]
            yield Table(
                f"Needles found: {label}", ["depth \\ tokens", *map("{:,}".format, needle["lengths"])], rows, True
            )


def _at(found: Any, *keys: str) -> Any:
    for key in keys:
        found = (found or {}).get(key)
    return found
