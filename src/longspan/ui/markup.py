"""Pieces of HTML. All of the page's HTML is `Markup`, which escapes whatever is put into it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Literal

import gradio as gr
from markupsafe import Markup, escape

from longspan.options.kinds import FIELDS
from longspan.ui.language import retell, say
from longspan.ui.objective import advised_in, with_objectives
from longspan.utils.errors import Failed, Refused

Kind = Literal["good", "busy", "warning", "error"]
Places = Mapping[str, Sequence[str]]  # flag -> the titles of the collapsible sections that contain its field

_FLAG = re.compile(r"(?<![A-Za-z0-9/-])--([a-z][a-z0-9_]+)")

# What on the page does the same as a command that a message advises.
_COMMANDS = {
    "`longspan pt`": "--use_chat_template false and --loss_scale all",
    "`longspan data`": "Check",
    "`longspan plan`": "Check",
    "`longspan infer`": "Try > Ask",
    "`longspan eval`": "Try > Evaluate",
    "`longspan export`": "Try > Export",
}


def notice(kind: Kind, text: str, is_outdated: bool = False) -> Markup:
    role, classes = "alert" if kind == "error" else "status", kind + " outdated" * is_outdated
    return Markup('<div class="notice {}" role="{}">{}</div>').format(classes, role, _with_whole_flags(text))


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


def thumbnails(images: Sequence[Mapping[str, Any]]) -> Markup:
    """Draw images that each have a `name`, and a `thumbnail` that is a JPEG in base64."""
    figure = Markup('<figure><img alt="" src="data:image/jpeg;base64,{thumbnail}"><small>{name}</small></figure>')
    drawn = Markup().join(figure.format_map(image) for image in images)
    return drawn and Markup('<div class="thumbnails">{}</div>').format(drawn)


def failure(verdict: Markup, error: str, places: Places | None = None, is_outdated: bool = False) -> Markup:
    """An error box with `verdict`, the command's error, and where on the page to find the flags that it names.

    `is_outdated` adds that the form has changed since. page.js can add that too.
    """
    since = Markup('<small class="when-outdated">{}</small>').format(say("The form has changed since this error."))
    text = Markup("<b>{}</b>\n{}").format(verdict, retell(_for_the_page(error)))
    return notice("error", text + (_directions(error, places) + since if places else ""), is_outdated)


def _for_the_page(message: str) -> str:
    for command, instead in _COMMANDS.items():
        message = message.replace(command, instead)
    return with_objectives(message)


def _directions(error: str, places: Places) -> Markup:
    lines = [say("To use {name}, choose it under Objective in the Train tab.", name=x) for x in advised_in(error)]
    error = _for_the_page(error)
    for name in dict.fromkeys(name for name in _FLAG.findall(error) if name in FIELDS):
        if name not in places:
            lines.append(say("--{name} is not on this tab.", name=name))
        elif places[name]:
            lines.append(Markup("--{}: {}").format(name, Markup(" > ").join(map(retell, places[name]))))
    return Markup("<small>{}</small>").format(Markup("\n").join(lines)) if lines else Markup()


def notes(texts: Sequence[str]) -> Markup:
    return Markup().join(notice("warning", retell(_for_the_page(text))) for text in dict.fromkeys(texts))


def refusal(error: Exception, places: Places | None = None) -> Markup:
    return failure(say("That cannot be done."), str(error), places)


def explained_in(box: gr.HTML, places: Places | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that shows a handler's `Refused` or `Failed` error in `box`, which must be one of its outputs."""

    def decorate(handler: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(handler)
        def explained(*inputs: Any) -> Any:
            try:
                return handler(*inputs)
            except (Refused, Failed) as error:
                return {box: refusal(error, places)}

        return explained

    return decorate
