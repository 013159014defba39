"""Pieces of HTML. All of the page's HTML is `Markup`, which escapes whatever is put into it."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Literal

import gradio as gr
from markupsafe import Markup

from longspan.errors import Failed, Refused

Kind = Literal["good", "busy", "warning", "error"]


def notice(kind: Kind, text: str) -> Markup:
    role = "alert" if kind == "error" else "status"
    return Markup('<div class="notice {}" role="{}">{}</div>').format(kind, role, text)


def heading(text: str) -> Markup:
    return Markup("<h3>{}</h3>").format(text)


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(text)


def verbatim(text: str) -> Markup:
    return Markup("<pre>{}</pre>").format(text)


def refusal(error: Exception) -> Markup:
    return notice("error", f"longspan: {error}")


def explained_in(box: gr.HTML) -> Callable[[Callable[..., Iterator[Any]]], Callable[..., Iterator[Any]]]:
    """Show a handler's refusal in `box`, one of its outputs, as the command line would word it."""

    def decorate(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        @wraps(handler)
        def explained(*inputs: Any) -> Iterator[Any]:
            try:
                yield from handler(*inputs)
            except (Refused, Failed) as error:
                yield {box: refusal(error)}

        return explained

    return decorate
