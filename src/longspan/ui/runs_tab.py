"""The Runs tab. It only looks at the runs' folders, so no run depends on its being open."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gradio as gr
from gradio.components import Component

from longspan.ui.jobs.commands import last_lines
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.language import say, translate
from longspan.ui.markup import explained_in, paragraph, verbatim
from longspan.ui.status import describe_run

Updates = dict[Component, Any]

_INTERVAL = 2  # seconds
_LOG_LINES = 300


class RunsTab:
    def __init__(self, runs: Runs, language: gr.Radio, page: gr.Blocks) -> None:
        self._runs, self._language = runs, language
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                self.chosen = gr.Radio([], show_label=False, container=False, interactive=True, elem_id="runs")
            with gr.Column(scale=3):
                with gr.Row():
                    self._stop = gr.Button("Stop and save", variant="stop", size="md", interactive=False)
                    self._resume = gr.Button("Resume", variant="primary", size="md", interactive=False)
                    self.copy_button = gr.Button("Copy settings to the form", size="md", interactive=False)
                self._message = gr.HTML()
                self._abandon = gr.Button("Stop now, without saving", size="sm", visible=False)
                self._status = gr.HTML(elem_id="status")
                self._log = gr.HTML(elem_id="log")
        self._connect(page)

    def choose(self, run: Run | None, language: str) -> Any:
        """An update of the list. Without `run`, the choice stays as it is."""
        names = [(f"{x.title} · {translate(x.state(), language)}", x.folder.name) for x in self._runs.all()]
        return gr.update(choices=names, value=run.folder.name) if run else gr.update(choices=names)

    def _connect(self, page: gr.Blocks) -> None:
        inputs = [self.chosen, self._language]
        outputs = {self.chosen, self._status, self._log, self._stop, self._resume, self._abandon, self.copy_button}
        # Not preprocessed: after a restart, Gradio would refuse an open page's choice as one that it never offered.
        manner: dict[str, Any] = {"show_progress": "hidden", "preprocess": False}
        gr.on([page.load, self.chosen.change], self._show, inputs, outputs, trigger_mode="always_last", **manner)
        # A request made while the server restarts can stay pending, so a tick must not wait for the one before.
        gr.Timer(_INTERVAL).tick(self._show, inputs, outputs, trigger_mode="multiple", **manner)
        actions: dict[gr.Button, Callable[[Run], None]] = {
            self._stop: Run.stop,
            self._abandon: partial(Run.stop, at_once=True),
            self._resume: Run.resume,
        }
        for button, action in actions.items():
            handler = explained_in(self._message)(partial(self._act, action))
            button.click(handler, inputs, outputs | {self._message}, **manner)

    def _act(self, action: Callable[[Run], None], name: str | None, language: str) -> Updates:
        if run := self._runs.named(name):
            action(run)
        return self._show(name, language) | {self._message: ""}

    def _show(self, name: str | None, language: str) -> Updates:
        chosen = self._runs.named(name)
        if not (run := chosen or next(iter(self._runs.all()), None)):
            return {self._status: paragraph(say("No runs yet. Start one in the Train tab."))}
        state = run.state()
        return {
            self.chosen: self.choose(None if chosen else run, language),
            self._status: describe_run(run, state),
            self._log: verbatim(last_lines(run.log(), _LOG_LINES)),
            self._stop: gr.update(interactive=state == "running"),
            self._abandon: gr.update(visible=state == "stopping"),
            self._resume: gr.update(interactive=state in ("stopped", "failed") and bool(run.checkpoints())),
            self.copy_button: gr.update(interactive=True),
        }
