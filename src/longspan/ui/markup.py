"""Pieces of HTML. All of the page's HTML is `Markup`, which escapes whatever is put into it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from inspect import isgeneratorfunction
from typing import Any, Literal

import gradio as gr
from markupsafe import Markup, escape

from longspan.options.kinds import FIELDS
from longspan.ui.language import retell, say
from longspan.utils.errors import Failed, Refused

Kind = Literal["good", "busy", "warning", "error"]
Places = Mapping[str, Sequence[str]]  # flag -> the titles of the collapsible sections that contain its field

_FLAG = re.compile(r"(?<![A-Za-z0-9/-])--([a-z][a-z0-9_]+)")


def notice(kind: Kind, text: str) -> Markup:
    role = "alert" if kind == "error" else "status"
    return Markup('<div class="notice {}" role="{}">{}</div>').format(kind, role, _with_whole_flags(text))


def _with_whole_flags(text: str) -> Markup:
    """Wrap each --flag in a span, so that the browser does not break a line after the dashes."""
    return Markup(_FLAG.sub(r'<span class="flag">\g<0></span>', str(escape(text))))


def heading(text: str) -> Markup:
    return Markup("<h3>{}</h3>").format(text)


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(_with_whole_flags(text))


def verbatim(text: str) -> Markup:
    return Markup("<pre>{}</pre>").format(text)


def folded(title: str, content: Markup) -> Markup:
    return Markup("<details><summary>{}</summary>{}</details>").format(title, content)


def failure(verdict: Markup, error: str, places: Places | None = None) -> Markup:
    """An error box with `verdict`, the command's error, and where on the page to find the flags that it names."""
    text = Markup("<b>{}</b>\n{}").format(verdict, retell(error))
    return notice("error", text + (_directions(error, places) if places else ""))


def _directions(error: str, places: Places) -> Markup:
    lines = []
    for name in dict.fromkeys(name for name in _FLAG.findall(error) if name in FIELDS):
        if name not in places:
            lines.append(say("--{name} is not on this tab.", name=name))
        elif places[name]:
            lines.append(Markup("--{}: {}").format(name, Markup(" > ").join(map(retell, places[name]))))
    return Markup("<small>{}</small>").format(Markup("\n").join(lines)) if lines else Markup()


def notes(texts: Sequence[str]) -> Markup:
    return Markup().join(notice("warning", retell(text)) for text in dict.fromkeys(texts))


def refusal(error: Exception, places: Places | None = None) -> Markup:
    return failure(say("That cannot be done."), str(error), places)


def explained_in(box: gr.HTML, places: Places | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that shows a handler's `Refused` or `Failed` error in `box`, which must be one of its outputs."""

    def decorate(handler: Callable[..., Any]) -> Callable[..., Any]:
        def at_once(*inputs: Any) -> Any:
            try:
                return handler(*inputs)
            except (Refused, Failed) as error:
                return {box: refusal(error, places)}

        def streaming(*inputs: Any) -> Iterator[Any]:
            try:
                yield from handler(*inputs)
            except (Refused, Failed) as error:
                yield {box: refusal(error, places)}

        return wraps(handler)(streaming if isgeneratorfunction(handler) else at_once)

    return decorate
