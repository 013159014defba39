"""English and Chinese. The code is written in English, and zh.yaml has the Chinese for each text."""

from functools import cache
from pathlib import Path

import gradio as gr
import yaml
from markupsafe import Markup

from longspan.options.schema import SftOptions

_LANGUAGES = [("English", "en"), ("中文", "zh")]
_RECALL = "() => localStorage.longspanLanguage ?? (navigator.language.startsWith('zh') ? 'zh' : 'en')"
_APPLY = "language => { document.body.dataset.language = localStorage.longspanLanguage = language }"


@cache
def chinese() -> dict[str, str]:
    """By the English text. An option's help is filed under its name, so that the English can be reworded."""
    book = yaml.safe_load(Path(__file__).with_name("zh.yaml").read_text("utf-8"))
    helps = {option_help(name): text for name, text in book["options"].items() if name in SftOptions.model_fields}
    return book["page"] | helps


def translate(text: str, language: str) -> str:
    return chinese().get(text, text) if language == "zh" else text


def option_help(name: str) -> str:
    return str(SftOptions.model_fields[name].description)


def say(text: str, **values: object) -> Markup:
    """Escaped text in both languages. The style sheet hides one, so results switch with the rest."""
    versions = ((code, translate(text, code).format(**values)) for _, code in _LANGUAGES)
    return Markup().join(Markup('<span class="in-{}">{}</span>').format(*version) for version in versions)


def language_switch() -> gr.Radio:
    return gr.Radio(_LANGUAGES, value="en", show_label=False, container=False, scale=0, min_width=210)


def connect(switch: gr.Radio, page: gr.Blocks) -> None:
    """Call it when the page is complete. It changes the components' wording and never their content."""
    english = wording(page)

    def reword(language: str) -> list[object]:
        return [gr.update(**{key: translate(x, language) for key, x in texts.items()}) for texts in english.values()]

    switch.change(reword, switch, list(english), show_progress="hidden")
    switch.change(None, switch, js=_APPLY)
    page.load(None, outputs=switch, js=_RECALL)


def wording(page: gr.Blocks) -> dict[gr.blocks.Block, dict[str, str]]:
    found = {}
    for block in page.blocks.values():
        keys = ["value"] if isinstance(block, gr.Button) else ["label", "info", "placeholder"]
        if texts := {key: text for key in keys if (text := getattr(block, key, None))}:
            found[block] = texts
    return found
