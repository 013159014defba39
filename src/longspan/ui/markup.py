"""Pieces of HTML. All of the page's HTML is `Markup`, which escapes whatever is put into it."""

from collections.abc import Callable, Iterator
from functools import wraps
from inspect import isgeneratorfunction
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


def explained_in(box: gr.HTML) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Show a handler's refusal in `box`, one of its outputs, as the command line would word it.

    Only a handler that streams should be a generator: Gradio sends its last result twice, which can undo typing.
    """

    def decorate(handler: Callable[..., Any]) -> Callable[..., Any]:
        def at_once(*inputs: Any) -> Any:
            try:
                return handler(*inputs)
            except (Refused, Failed) as error:
                return {box: refusal(error)}

        def streaming(*inputs: Any) -> Iterator[Any]:
            try:
                yield from handler(*inputs)
            except (Refused, Failed) as error:
                yield {box: refusal(error)}

        return wraps(handler)(streaming if isgeneratorfunction(handler) else at_once)

    return decorate
