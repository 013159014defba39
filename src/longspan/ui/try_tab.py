"""The Try tab: `infer`, `eval` and `export` on a checkpoint."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component
from markupsafe import Markup

from longspan.errors import Refused
from longspan.files import user_path
from longspan.ui.jobs.commands import Commands, Output, last_lines
from longspan.ui.jobs.folders import keep_upload, new_folder
from longspan.ui.jobs.runs import Runs
from longspan.ui.language import say
from longspan.ui.markup import explained_in, notice, paragraph, verbatim
from longspan.ui.values import to_flags

Updates = dict[Component, Any]


class TryTab:
    def __init__(self, home: Path, runs: Runs, commands: Commands, tab: gr.Tab) -> None:
        self._home, self._runs, self._commands = home, runs, commands
        self._checkpoint = gr.Dropdown(
            [],
            label="Checkpoint",
            info="One of your runs' checkpoints, or the path of any other.",
            allow_custom_value=True,
            elem_id="checkpoint",
        )
        choice = [self._checkpoint, gr.State()]  # and which was the newest when they were last listed
        tab.select(self._list_checkpoints, choice, choice, show_progress="hidden")
        with gr.Tab("Ask"):
            self._draw_question()
        with gr.Tab("Needle test"):
            self._draw_needle_test()
        with gr.Tab("Export"):
            self._draw_export()

    def _draw_question(self) -> None:
        with gr.Row():
            with gr.Column():
                document = self._file("Document (optional)", "A text file, put before the question.")
                question = gr.Textbox(label="Question", lines=3, elem_id="question")
                with gr.Row():
                    length = gr.Textbox("512", label="Most tokens in the reply", max_lines=1)
                    temperature = gr.Textbox("0", label="Temperature (0: no randomness)", max_lines=1)
                with gr.Row():
                    start, cancel = gr.Button("Ask", variant="primary"), gr.Button("Cancel")
            with gr.Column():
                self._reply = gr.Textbox(label="Reply", lines=14, interactive=False, buttons=["copy"], elem_id="reply")
                self._asking = gr.HTML(elem_id="asking")
        inputs = [self._checkpoint, document, question, length, temperature]
        ask = explained_in(self._asking)(self._ask)
        event = start.click(ask, inputs, {self._reply, self._asking}, show_progress="hidden")
        cancel.click(_cancelled, outputs=self._asking, cancels=event)

    def _draw_needle_test(self) -> None:
        hint = paragraph(say("Hides a fact in a long text and asks for it, at each length and depth."))
        several = {"info": "Put spaces between the numbers.", "max_lines": 1}
        with gr.Row():
            with gr.Column():
                lengths = gr.Textbox("1024 4096 16384", label="Lengths in tokens", **several)
                depths = gr.Textbox("0 0.25 0.5 0.75 1", label="Depths (0: the start, 1: the end)", **several)
                haystack = self._file("Text to hide it in (optional)", "A text file like those that you work with.")
                with gr.Row():
                    start, cancel = gr.Button("Run the test", variant="primary"), gr.Button("Cancel")
            with gr.Column():
                self._needle = gr.HTML(hint, elem_id="needle")
        test = explained_in(self._needle)(self._test)
        event = start.click(test, [self._checkpoint, lengths, depths, haystack], {self._needle}, show_progress="hidden")
        cancel.click(_cancelled, outputs=self._needle, cancels=event)

    def _draw_export(self) -> None:
        gr.HTML(paragraph(say("Merges the adapter into the model, for transformers, vLLM and others to load.")))
        folder = gr.Textbox(label="Export to", info="A new or empty folder on the server.", max_lines=1)
        start = gr.Button("Export", variant="primary")
        self._exporting = gr.HTML(elem_id="exporting")
        export = explained_in(self._exporting)(self._export)
        start.click(export, [self._checkpoint, folder], {self._exporting}, show_progress="hidden")

    def _file(self, label: str, info: str) -> gr.Textbox:
        path = gr.Textbox(label=label, info=info, placeholder="A path on the server, or upload a file", max_lines=1)
        button = gr.UploadButton("Upload a document", size="sm")
        button.upload(lambda upload: keep_upload(self._home, upload), button, path)
        return path

    def _list_checkpoints(self, chosen: str | None, seen: str | None) -> tuple[Any, str | None]:
        """A checkpoint that has been saved since the last visit is the one to try."""
        paths = list(dict.fromkeys(str(path) for run in self._runs.all() for path in run.checkpoints()))
        newest = next(iter(paths), None)
        return gr.update(choices=paths, value=chosen if chosen and newest == seen else newest), newest

    def _ask(self, checkpoint: str, document: str, question: str, length: str, temperature: str) -> Iterator[Updates]:
        if not question.strip():
            raise Refused("The question is empty. Write one.")
        words = _words("infer", checkpoint, file=document.strip(), max_new_tokens=length, temperature=temperature)
        for output in self._commands.stream([*words, f"--prompt={question}"]):
            yield {self._reply: output.stdout, self._asking: _outcome(output)}

    def _test(self, checkpoint: str, lengths: str, depths: str, haystack: str) -> Iterator[Updates]:
        grid = {"needle_lengths": lengths.split(), "needle_depths": depths.split()}
        words = _words("eval", checkpoint, tasks="needle", **grid, haystack=haystack.strip())
        folder = new_folder(self._home / "needle")
        for output in self._commands.stream([*words, "--output_dir", str(folder)]):
            yield {self._needle: _outcome(output)}
        if output.status == 0:
            picture = base64.b64encode((folder / "needle.png").read_bytes()).decode()
            heat_map = Markup('<img alt="Heat map" src="data:image/png;base64,{}">').format(picture)
            yield {self._needle: heat_map + verbatim(output.stdout) + paragraph(say("Saved in {path}", path=folder))}

    def _export(self, checkpoint: str, folder: str) -> Iterator[Updates]:
        if not (folder := folder.strip()):
            raise Refused("No folder was named. Name a new or empty one.")
        words = _words("export", checkpoint, merge_lora=True, output_dir=folder)
        yield {self._exporting: notice("busy", say("Working…"))}
        output = self._commands.run(words)  # not streamed, so that it finishes even if the tab is closed
        saved = say("Saved in {path}", path=user_path(folder).absolute())
        yield {self._exporting: notice("error", output.error) if output.status else notice("good", saved)}


def _words(command: str, checkpoint: str | None, **options: Any) -> list[str]:
    if not checkpoint or not checkpoint.strip():
        raise Refused("No checkpoint was chosen. Train a model first, or type the path of a checkpoint-N folder.")
    given = {name: value for name, value in options.items() if value}
    return [command, *to_flags({"adapters": checkpoint.strip()} | given)]


def _outcome(output: Output) -> Markup:
    if output.status:
        return notice("error", output.error)
    state = notice("busy", say("Working…")) if output.status is None else notice("good", say("Done."))
    return state + verbatim(last_lines(output.stderr, 8))


def _cancelled() -> Markup:
    return notice("warning", say("Cancelled."))
