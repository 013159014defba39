"""The Runs tab. It reads all state from the runs' folders, so runs continue when the page is closed."""

from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.ui.jobs.commands import Commands, last_lines
from longspan.ui.jobs.resumption import Resumptions
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.language import retell, say, translate
from longspan.ui.live import Updates, act, follow, hidden
from longspan.ui.markup import explained_in, folded, heading, notice, paragraph, verbatim
from longspan.ui.status import describe_run, describe_settings
from longspan.utils.errors import Refused

_INTERVAL = 2  # seconds
_LOG_LINES = 300


class RunsTab:
    def __init__(self, runs: Runs, language: gr.Radio, page: gr.Blocks, commands: Commands | None = None) -> None:
        self._runs, self._language, self._resumptions = runs, language, Resumptions(commands or Commands())
        with gr.Row():
            with gr.Column(scale=1, min_width=320):
                self.chosen = gr.Radio(
                    [], label="Runs", show_label=False, interactive=True, elem_id="runs", elem_classes="bare"
                )
                self._unlisted = gr.HTML(elem_id="unlisted")
            with gr.Column(scale=3):
                self._title = gr.HTML(elem_id="run-title")
                with gr.Row(elem_id="run-buttons"):
                    self._stop_button = _button("Stop and save", variant="stop")
                    self._resume_button = _button("Resume", variant="primary")
                    self._restart_button = _button("Start over…")
                    self.try_button = _button("Try it")
                    self.further_button = _button("Train it further")
                    self.copy_button = _button("Copy settings to the form")
                self.message = gr.HTML(elem_id="runs-message")
                self._abandon_button = gr.Button("Stop now, without saving", size="sm", visible=False)
                with gr.Column(visible=False) as self._question:
                    asked = say("Train again from the beginning, as a new run? What this run has written stays.")
                    gr.HTML(notice("warning", asked))
                    with gr.Row():
                        self._yes, self._no = gr.Button("Yes, start over", size="md"), gr.Button("No", size="md")
                self._status = gr.HTML(elem_id="status")
                self._settings = gr.HTML(elem_id="settings")
                self._log = gr.HTML(elem_id="log")
        self._asked = hidden()  # the run that the "Start over" confirmation is about
        self._connect()

    def choose(self, run: Run | None, language: str) -> Any:
        """An update that refreshes the list of runs and selects `run`. Without `run`, the selection stays."""
        names = [(_entry(each, language), each.folder.name) for each in self._runs.listed()]
        return gr.update(choices=names, value=run.folder.name) if run else gr.update(choices=names)

    def chosen_run(self, inputs: Updates) -> Run:
        if not (run := self._runs.named(inputs[self.chosen])):
            raise Refused("No run is chosen. Choose one in the list.")
        return run

    def _connect(self) -> None:
        explained = explained_in(self.message)
        for button, handler in (
            (self._stop_button, self._stop),
            (self._abandon_button, self._abandon),
            (self._resume_button, self._resume),
        ):
            act(button.click, explained(handler), [self.chosen], [self.message])
        self._restart_button.click(None, self.chosen, self._asked, js="name => name")
        gr.on([self._no.click, self.chosen.change], None, outputs=[self._asked, self.message], js="() => ['', '']")
        act(self._yes.click, explained(self._start_over), [self._asked], [self.message, self.chosen, self._asked])
        self._boxes = [self._title, self._status, self._settings, self._log]
        self._buttons = [self._stop_button, self._resume_button, self._restart_button]
        self._buttons += [self.try_button, self.further_button, self.copy_button]
        others = [self.chosen, self._unlisted, self._abandon_button, self._question]
        inputs = [self.chosen, self._asked, self._language]
        follow("runs", self._show, inputs, self._boxes + self._buttons + others, _INTERVAL)

    def _stop(self, inputs: Updates) -> Updates:
        self.chosen_run(inputs).stop()
        return {self.message: ""}

    def _abandon(self, inputs: Updates) -> Updates:
        self.chosen_run(inputs).stop(at_once=True)
        return {self.message: ""}

    def _resume(self, inputs: Updates) -> Updates:
        if not (run := self.chosen_run(inputs)).is_alive():  # if it is alive, this is a double click
            if not (checkpoint := self._resumptions.of(run).checkpoint):
                raise Refused("This run's checkpoints have just changed. See its new status below.")
            run.resume(checkpoint)
        return {self.message: ""}

    def _start_over(self, inputs: Updates) -> Updates:
        run = self._runs.named(inputs[self._asked])
        return {self.chosen: run.start_over().folder.name, self._asked: "", self.message: ""} if run else {}

    def _show(self, inputs: Updates) -> Updates:
        run = self._runs.named(inputs[self.chosen])
        updates = {self.chosen: self.choose(None, inputs[self._language]), self._unlisted: self._describe_unlisted(run)}
        updates |= dict.fromkeys(self._boxes, "") | {x: gr.update(interactive=False) for x in self._buttons}
        updates |= {self._abandon_button: gr.update(visible=False), self._question: gr.update(visible=False)}
        if run:
            return updates | self._show_run(run, inputs[self._asked] == run.folder.name)
        hint = say("Choose a run.") if self._runs.listed() else say("No runs yet. Start one in the Train tab.")
        return updates | {self._status: paragraph(hint)}

    def _show_run(self, run: Run, is_asked: bool) -> Updates:
        state, has_checkpoint = run.state(), bool(run.checkpoints())
        found = self._resumptions.of(run) if state in ("stopped", "failed") and run.output() else None
        is_stuck = bool(found and not found.checkpoint and found.verdict != "reading")
        return {
            self._title: heading(Markup("{} <small>{}</small>").format(run.name, run.started)),
            self._status: describe_run(run, state, resumption=found),
            self._settings: describe_settings(run),
            self._log: verbatim(last_lines(run.log(), _LOG_LINES)),
            self._stop_button: gr.update(interactive=state == "running"),
            self._resume_button: gr.update(interactive=bool(found and found.checkpoint)),
            self._restart_button: gr.update(interactive=is_stuck),
            self.try_button: gr.update(interactive=has_checkpoint),
            self.further_button: gr.update(interactive=has_checkpoint),
            self.copy_button: gr.update(interactive=True),
            self._abandon_button: gr.update(visible=state == "stopping"),
            self._question: gr.update(visible=is_stuck and is_asked),
        }

    def _describe_unlisted(self, chosen: Run | None) -> Markup:
        """Show the newest run's error if its start was refused.

        The user may have closed the page before it appeared.
        """
        run = next(iter(self._runs.all()), None)
        if not run or run == chosen or not run.never_began() or run.state() != "failed":
            return Markup()
        return folded(say("The start at {time} was refused.", time=run.started), verbatim(retell(run.error())))


def _button(text: str, **manner: Any) -> gr.Button:
    return gr.Button(text, size="md", interactive=False, **manner)


def _entry(run: Run, language: str) -> str:
    data = run.options.get("dataset", [])
    folder = Path(*output.parts[-2:]) if (output := run.output()) else ""
    lines = [f"{run.name} · {translate(run.state(), language)}", ", ".join(Path(x).name for x in data), folder]
    return "\n".join(str(line) for line in [*lines, run.started] if line)
