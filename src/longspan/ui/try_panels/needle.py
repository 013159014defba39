"""The needle test: `longspan eval --tasks needle`, and its heat map."""

import base64
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.options.evaluation import EvalOptions
from longspan.options.resolve import check_command_values
from longspan.ui.form import text_field
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.folders import new_folder
from longspan.ui.jobs.uploads import Uploads
from longspan.ui.language import say
from longspan.ui.live import Updates
from longspan.ui.markup import paragraph, verbatim
from longspan.ui.try_panels.command import Attempt, CommandPanel
from longspan.ui.try_panels.path_field import path_field
from longspan.ui.try_panels.picker import Picker

_DEPTHS = "0, 0.25, 0.5, 0.75, 1"


class NeedlePanel:
    def __init__(self, home: Path, uploads: Uploads, picker: Picker, commands: Commands) -> None:
        self._picker = picker
        places = picker.places | dict.fromkeys(("needle_lengths", "needle_depths", "haystack"), ())
        with gr.Row():
            with gr.Column():
                gr.HTML(paragraph(say("Hides a fact in a long text and asks for it, at each length and depth.")))
                self._lengths = text_field(
                    "needle_lengths",
                    "Lengths in tokens (--needle_lengths)",
                    info="Empty: four lengths up to 8192, or up to the model's limit.",
                    placeholder="e.g. 1k, 4k, 16k",
                )
                info = "0 is the start of the text, and 1 is its end."
                self._depths = text_field("needle_depths", "Depths (--needle_depths)", _DEPTHS, info=info)
                label, info = "Text to hide it in (--haystack)", "Optional: a text file similar to your real documents."
                self._haystack = path_field(uploads, "haystack", label, info)
                panel = CommandPanel(commands, "eval", "Run the test", places, "needle")
            with gr.Column(elem_id="needle"):
                fields = [*picker.fields, self._lengths, self._depths, self._haystack]
                panel.show_here(fields, self._read, lambda _: new_folder(home / "needle"), _describe)

    def _read(self, inputs: Updates) -> dict[str, Any]:
        typed = {
            "needle_lengths": inputs[self._lengths].strip(),
            "needle_depths": re.findall(r"[^\s,;\uff0c\u3001]+", inputs[self._depths]),
            "haystack": inputs[self._haystack].strip(),
        }
        options = self._picker.read(inputs, "eval") | {"tasks": "needle"} | {x: y for x, y in typed.items() if y}
        own, _ = check_command_values(options, EvalOptions)
        return options | own.model_dump(include={"needle_lengths"}, exclude_defaults=True)


def _describe(attempt: Attempt) -> Markup:
    report = verbatim(attempt.job.output().stdout)
    with suppress(OSError):  # the result's folder may have been deleted
        picture = base64.b64encode((attempt.folder / "needle.png").read_bytes()).decode()
        heat_map = Markup('<img alt="Heat map" src="data:image/png;base64,{}">').format(picture)
        report = heat_map + report + paragraph(say("Saved in {path}", path=attempt.folder))
    return report
