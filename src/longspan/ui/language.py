"""English and Chinese. The code is written in English, and zh.yaml has the Chinese for each text."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import gradio as gr
import yaml
from markupsafe import Markup

from longspan.options.schema import SftOptions
from longspan.ui.live import act

_LANGUAGES = [("English", "en"), ("中文", "zh")]
_RECALL = "() => localStorage.longspanLanguage ?? (navigator.language.startsWith('zh') ? 'zh' : 'en')"
_APPLY = (
    "code => { document.documentElement.lang = document.body.dataset.language = localStorage.longspanLanguage = code }"
)


@cache
def chinese() -> dict[str, str]:
    """The Chinese for each English text. zh.yaml keys an option's help by its name, so the English can be reworded."""
    book = yaml.safe_load(Path(__file__).with_name("zh.yaml").read_text("utf-8"))
    known = book["options"].keys() & SftOptions.model_fields.keys()
    helps = {option_help(name): literal(book["options"][name]) for name in known}
    return book["page"] | helps


def translate(text: str, language: str) -> str:
    return chinese().get(text, text) if language == "zh" else text


def option_help(name: str) -> str:
    return literal(str(SftOptions.model_fields[name].description))


def literal(text: str) -> str:
    """Stop Gradio 6.34 from reading a help text as Markdown, which cannot be escaped there.

    A line break is put after each character that could start markup, which disables it. style.css hides the breaks.
    """
    return re.sub(r"(?<![A-Za-z0-9])_|\*|\](?=\()", "\\g<0>\n", text)


def say(text: str, **values: object) -> Markup:
    """Format `text` as escaped HTML in both languages. style.css hides one, so switching language needs no redraw."""
    return _in_both(lambda code: translate(text, code).format(**values))


def retell(message: str) -> Markup:
    """A command's error or note as HTML. Lines that zh.yaml has are translated, and the others stay in English."""
    lines = message.removeprefix("longspan: ").split("\n")
    return Markup("\n").join(_in_both(partial(translate, line)) if line in chinese() else line for line in lines)


def _in_both(text_in: Callable[[str], str]) -> Markup:
    versions = ((code, text_in(code)) for _, code in _LANGUAGES)
    return Markup().join(Markup('<span class="in-{}">{}</span>').format(*version) for version in versions)


def language_switch() -> gr.Radio:
    return gr.Radio(
        _LANGUAGES, value="en", label="Language", show_label=False, scale=0, min_width=210, elem_classes="bare"
    )


def connect(switch: gr.Radio, page: gr.Blocks) -> None:
    """Make `switch` translate the page's labels, hints and buttons, but not its values.

    Call it on the finished page.
    """
    english = wording(page)
    lists = [x for x in english if isinstance(x, gr.Dropdown) and any(label in chinese() for label, _ in x.choices)]

    def reword(inputs: dict[gr.Radio, str]) -> dict[gr.blocks.Block, object]:
        language = inputs[switch]
        updates: dict[gr.blocks.Block, Any] = {
            block: gr.update(**{key: translate(text, language) for key, text in texts.items()})
            for block, texts in english.items()
        }
        for block in lists:
            updates[block]["choices"] = [(translate(label, language), value) for label, value in block.choices]
        return updates

    act(switch.change, reword, [switch], english)
    switch.change(None, switch, js=_APPLY)
    page.load(None, outputs=switch, js=_RECALL)


def wording(page: gr.Blocks) -> dict[gr.blocks.Block, dict[str, str]]:
    found = {}
    for block in page.blocks.values():
        keys = ["value"] if isinstance(block, gr.Button) else ["label", "info", "placeholder"]
        if texts := {key: text for key in keys if (text := getattr(block, key, None))}:
            found[block] = texts
    return found
