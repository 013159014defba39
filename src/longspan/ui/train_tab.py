"""The Train tab: the form, the check, and the way in and out of YAML."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component
from markupsafe import Markup

from longspan.errors import Refused
from longspan.ui.check import check
from longspan.ui.form import Form
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.folders import keep_upload
from longspan.ui.language import say
from longspan.ui.markup import explained_in, notice, paragraph
from longspan.ui.values import command_line, from_yaml, to_yaml, training_words

Updates = dict[Component, Any]

# The browser makes the file, so the server hands out none.
_DOWNLOAD = """text => {
    const link = {href: URL.createObjectURL(new Blob([text])), download: "longspan.yaml"};
    if (text) Object.assign(document.createElement("a"), link).click();
}"""


class TrainTab:
    def __init__(self, home: Path, commands: Commands) -> None:
        self._home, self._commands = home, commands
        with gr.Row():
            with gr.Column():
                self.form = Form()
                self._command = gr.Textbox(
                    "longspan sft",
                    label="The same on the command line",
                    interactive=False,
                    buttons=["copy"],
                    elem_id="command",
                )
                with gr.Row():
                    self._save_button = gr.Button("Save as YAML", size="md")
                    self._load_button = gr.UploadButton("Load YAML", size="md")
            with gr.Column(elem_id="beside"):
                with gr.Row():
                    self._check_button = gr.Button("Check")
                    self.start_button = gr.Button("Start training", variant="primary")
                self.message = gr.HTML(elem_id="train-message")
                self._outdated = gr.HTML()
                hint = say("Name a model and data. Check then shows what would be learnt, and whether it fits.")
                self._report = gr.HTML(paragraph(hint), elem_id="report")
        self._yaml = gr.Textbox(visible="hidden")
        self._checked = gr.State()  # the options that the report is about
        self._connect()

    def _connect(self) -> None:
        fields, explained = set(self.form.fields.values()), explained_in(self.message)
        checked = self._check_button.click(
            explained(self._check),
            fields,
            {self.message, self._report, self._outdated, self._checked},
            show_progress="hidden",
            trigger_mode="always_last",  # a click during a check is for the form as it has become
        )
        following = (self._follow, fields | {self._checked}, [self._command, self._outdated])
        checked.then(*following, show_progress="hidden")
        gr.on([field.change for field in fields], *following, show_progress="hidden", trigger_mode="always_last")
        dataset, upload, load = self.form.fields["dataset"], self.form.upload, self._load_button
        upload.upload(explained(self._add_data), [upload, dataset], {dataset, self.message}, show_progress="hidden")
        load.upload(explained(self._load), load, fields | {self.message}, show_progress="hidden")
        saved = self._save_button.click(explained(self._save), fields, {self._yaml, self.message})
        saved.success(None, self._yaml, js=_DOWNLOAD)

    def _check(self, inputs: Updates) -> Iterator[Updates]:
        yield {self.message: "", self._report: "", self._outdated: "", self._checked: None}
        options = self.form.read(inputs)
        for report in check(self._commands, options):
            yield {self._report: report, self._checked: options}

    def _follow(self, inputs: Updates) -> tuple[str, str]:
        try:
            options = self.form.read(inputs)
            command = command_line(training_words(options))
        except Refused as error:
            options, command = {}, f"# {error}"
        is_outdated = inputs[self._checked] not in (None, options)
        return command, notice("warning", say("The form has changed since this check.")) if is_outdated else ""

    def _add_data(self, uploads: list[str], listed: str) -> Updates:
        paths = [keep_upload(self._home, upload) for upload in uploads]
        return {self.form.fields["dataset"]: "\n".join([listed.strip(), *paths]).strip()}

    def _load(self, upload: str) -> Updates:
        options, notes = from_yaml(Path(upload))
        loaded = notice("good", say("Loaded {name}.", name=Path(upload).name))
        return self.form.fill(options) | {self.message: loaded + Markup().join(notice("warning", x) for x in notes)}

    def _save(self, inputs: Updates) -> Iterator[Updates]:
        yield {self._yaml: "", self.message: ""}
        yield {self._yaml: to_yaml(self.form.read(inputs))}
