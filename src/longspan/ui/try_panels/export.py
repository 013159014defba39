"""The export: `longspan export --merge_lora true`."""

from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.ui.jobs.commands import Commands
from longspan.ui.language import say
from longspan.ui.live import Updates
from longspan.ui.markup import notice, paragraph
from longspan.ui.try_panels.command import Attempt, CommandPanel
from longspan.ui.try_panels.picker import Picker
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import check_new_folder


class ExportPanel:
    def __init__(self, picker: Picker, commands: Commands) -> None:
        self._picker = picker
        with gr.Row():
            with gr.Column():
                gr.HTML(paragraph(say("Merges the adapter into the model, for transformers, vLLM and others to load.")))
                self._folder = gr.Textbox(
                    label="Export to (--output_dir)",
                    info="A new or empty folder on the server.",
                    max_lines=1,
                    interactive=True,
                    elem_id="export-folder",
                )
                panel = CommandPanel(commands, "export", "Export", picker.places | {"output_dir": ()})
            with gr.Column():
                results = gr.HTML(elem_id="exporting")
        panel.connect([*picker.fields, self._folder], self._read, _choose_folder, _describe, results)

    def _read(self, inputs: Updates) -> dict[str, Any]:
        if not (folder := inputs[self._folder].strip()):
            raise Refused("No folder was named. Name a new or empty one.")
        return self._picker.read(inputs, "export") | {"merge_lora": True, "output_dir": folder}


def _choose_folder(options: dict[str, Any]) -> Path:
    with paths_checked():
        return check_new_folder(options["output_dir"])


def _describe(attempt: Attempt) -> Markup:
    return notice("good", say("Saved in {path}", path=attempt.folder))
