"""English and Chinese. The code is written in English, and zh.yaml has the Chinese for each text."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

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
    """By the English text. An option's help is filed under its name, so that the English can be reworded."""
    book = yaml.safe_load(Path(__file__).with_name("zh.yaml").read_text("utf-8"))
    known = book["options"].keys() & SftOptions.model_fields.keys()
    helps = {option_help(name): literal(book["options"][name]) for name in known}
    return book["page"] | helps


def translate(text: str, language: str) -> str:
    return chinese().get(text, text) if language == "zh" else text


def option_help(name: str) -> str:
    return literal(str(SftOptions.model_fields[name].description))


def literal(text: str) -> str:
    """Gradio 6.34 reads a help as Markdown, which has no escape there.

    A mark followed by a line break opens nothing, and the style sheet hides the break.
    """
    return re.sub(r"(?<![A-Za-z0-9])_|\*|\](?=\()", "\\g<0>\n", text)


def say(text: str, **values: object) -> Markup:
    """Escaped text in both languages. The style sheet hides one, so results switch with the rest."""
    return _in_both(lambda code: translate(text, code).format(**values))


def retell(message: str) -> Markup:
    """An error or a note. The lines that zh.yaml has are translated, and the others stay in the command's English."""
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
    """Call it when the page is complete. It changes the components' wording and never their content."""
    english = wording(page)

    def reword(inputs: dict[gr.Radio, str]) -> dict[gr.blocks.Block, object]:
        return {
            block: gr.update(**{key: translate(text, inputs[switch]) for key, text in texts.items()})
            for block, texts in english.items()
        }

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
