"""The export: `longspan export --merge_lora true`, with a Modelfile for Ollama or a GGUF file if they are asked for."""

import re
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.options.kinds import forms
from longspan.ui.form import text_field
from longspan.ui.jobs.commands import Commands
from longspan.ui.language import say
from longspan.ui.live import Updates
from longspan.ui.markup import notice, paragraph, verbatim
from longspan.ui.try_panels.command import Attempt, CommandPanel
from longspan.ui.try_panels.picker import Picker
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import check_new_folder


class ExportPanel:
    def __init__(self, picker: Picker, commands: Commands) -> None:
        self._picker = picker
        with gr.Row():
            with gr.Column():
                info = "A new or empty folder on the server. transformers and vLLM load the merged model from it."
                self._folder = text_field("export-folder", "Export to (--output_dir)", info=info)
                self._formats = _format_fields()
                places = picker.places | dict.fromkeys(("output_dir", *self._formats), ())
                panel = CommandPanel(commands, "export", "Export", places)
            with gr.Column(elem_id="exporting"):
                fields = [*picker.fields, self._folder, *self._formats.values()]
                panel.show_here(fields, self._read, _choose_folder, _describe)

    def _read(self, inputs: Updates) -> dict[str, Any]:
        if not (folder := inputs[self._folder].strip()):
            raise Refused("No folder was named. Name a new or empty one.")
        formats = {name: inputs[field] for name, field in self._formats.items()}
        formats["llama_cpp_dir"] = formats["to_gguf"] and formats["llama_cpp_dir"].strip()
        chosen = {name: value for name, value in formats.items() if value}
        return self._picker.read(inputs, "export") | {"merge_lora": True, "output_dir": folder} | chosen


def _format_fields() -> dict[str, Any]:
    ollama = gr.Checkbox(label="Add a Modelfile for Ollama (--to_ollama)", interactive=True, elem_id="to_ollama")
    with gr.Row():
        gguf = gr.Dropdown(
            [("-", ""), *forms("to_gguf")],
            value="",
            label="Add a GGUF file (--to_gguf)",
            info="For llama.cpp and Ollama. If in doubt, take q8_0.",
            filterable=False,
            interactive=True,
            elem_id="to_gguf",
        )
        info = "For GGUF: a clone on the server. Its converter is run."
        clone = text_field("llama_cpp_dir", "llama.cpp (--llama_cpp_dir)", info=info)
    return {"to_ollama": ollama, "to_gguf": gguf, "llama_cpp_dir": clone}


def _choose_folder(options: dict[str, Any]) -> Path:
    with paths_checked():
        return check_new_folder(options["output_dir"])


def _describe(attempt: Attempt) -> Markup:
    report = notice("good", say("Saved in {path}", path=attempt.folder))
    if commands := re.findall("^To run it: (.+)", attempt.job.output().stdout, re.MULTILINE):
        report += paragraph(say("To serve it, run this in a terminal:")) + Markup().join(map(verbatim, commands))
    return report
