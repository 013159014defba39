"""The report of `eval`: one HTML file that has no script and fetches nothing. Its layout is in `report.html`."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from longspan.evaluation.differences import Result, is_share
from longspan.evaluation.plots import Plot
from longspan.evaluation.tables import figure, headline, labels, models, tables, title
from longspan.utils.text import printable


def report(result: Result, plots: Sequence[Plot], notes: Sequence[str]) -> str:
    """Return the page, in ASCII. Every value is escaped, and its control characters are spelled out."""
    pages = Environment(autoescape=True, finalize=_shown, undefined=StrictUndefined, trim_blocks=True)
    page = pages.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        result=result,
        models=list(zip(labels(result), models(result), strict=True)),
        headline=headline(result),
        notes=notes,
        tables=tables(result),
        plots=[(plot.description, base64.b64encode(plot.png).decode()) for plot in plots],
        rows=_worst_first(result),
        title=title,
        figure=figure,
        is_share=is_share,
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _shown(value: Any) -> str:
    return value if isinstance(value, Markup) else printable(str(value).replace("\r\n", "\n"))


def _worst_first(result: Result) -> list[Result]:
    """Each question with the models' replies. Of equally bad ones, those that the other model got right come first."""
    first, *others = (each.get("answers", {}).get("replies", ()) for each in models(result))
    by_source = [{reply["source"]: reply for reply in replies} for replies in others]
    rows = []
    for reply in first:
        replies = [reply, *(each.get(reply["source"]) for each in by_source)]
        own, other = (math.inf if not x or x["main_score"] is None else x["main_score"] for x in (reply, replies[-1]))
        change = "same" if own == other or math.inf in (own, other) else "better" if own > other else "worse"
        rows.append({"replies": replies, "change": change, "order": (own, -other, reply.get("f1", 0))})
    return sorted(rows, key=lambda row: row["order"])
