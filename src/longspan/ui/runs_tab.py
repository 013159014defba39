"""The Runs tab. It reads all state from the runs' folders, so runs continue when the page is closed."""

from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.ui.charts import OTHER_COLOURS
from longspan.ui.curves import describe_curves, describe_replies
from longspan.ui.jobs.commands import last_lines
from longspan.ui.jobs.resumption import Resumptions
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.language import retell, say
from longspan.ui.live import Updates, act, follow, hidden
from longspan.ui.markup import explained_in, folded, heading, notice, paragraph, verbatim
from longspan.ui.run_list import entries, numbered
from longspan.ui.status import describe_run, describe_settings
from longspan.utils.errors import Refused

_INTERVAL = 2  # seconds
_LOG_LINES = 300


class RunsTab:
    def __init__(self, runs: Runs, resumptions: Resumptions, language: gr.Radio) -> None:
        self._runs, self._resumptions, self._language = runs, resumptions, language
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
                    self._accept_button = gr.Button("Resume with the changed data", size="md", visible=False)
                    self._restart_button = _button("Start over…")
                    self.try_button = _button("Try it")
                    self.evaluate_button = _button("Evaluate it")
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
                self._others = gr.Dropdown(
                    [],
                    label="Lay other runs over the curves",
                    multiselect=True,
                    max_choices=len(OTHER_COLOURS),
                    interactive=True,
                    visible="hidden",
                    elem_id="other-runs",
                )
                self._curves, self._replies = gr.HTML(elem_id="curves"), gr.HTML(elem_id="replies")
                self._settings = gr.HTML(elem_id="settings")
                self._log = gr.HTML(elem_id="log")
        self._asked = hidden()  # the run that the "Start over" confirmation is about
        self._connect()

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
            (self._accept_button, self._resume_with_changed_data),
        ):
            act(button.click, explained(handler), [self.chosen], [self.message])
        self._restart_button.click(None, self.chosen, self._asked, js="name => name")
        gr.on([self._no.click, self.chosen.change], None, outputs=[self._asked, self.message], js="() => ['', '']")
        act(self._yes.click, explained(self._start_over), [self._asked], [self.message, self.chosen, self._asked])
        self._boxes = [self._title, self._status, self._curves, self._replies, self._settings, self._log]
        self._buttons = [self._stop_button, self._resume_button, self._restart_button]
        self._buttons += [self.try_button, self.evaluate_button, self.further_button, self.copy_button]
        self._occasional = [self._accept_button, self._abandon_button, self._question]
        others = [self.chosen, self._others, self._unlisted, *self._occasional]
        inputs = [self.chosen, self._others, self._asked, self._language]
        follow("runs", self._show, inputs, self._boxes + self._buttons + others, _INTERVAL)

    def _stop(self, inputs: Updates) -> Updates:
        self.chosen_run(inputs).stop()
        return {self.message: ""}

    def _abandon(self, inputs: Updates) -> Updates:
        self.chosen_run(inputs).stop(at_once=True)
        return {self.message: ""}

    def _resume(self, inputs: Updates, with_changed_data: bool = False) -> Updates:
        if not (run := self.chosen_run(inputs)).is_alive():  # if it is alive, this is a double click
            if not (checkpoint := self._resumptions.of(run).checkpoint):
                raise Refused("This run's checkpoints have just changed. See its new status below.")
            run.resume(checkpoint, with_changed_data)
        return {self.message: ""}

    def _resume_with_changed_data(self, inputs: Updates) -> Updates:
        return self._resume(inputs, with_changed_data=True)

    def _start_over(self, inputs: Updates) -> Updates:
        run = self._runs.named(inputs[self._asked])
        return {self.chosen: run.start_over().folder.name, self._asked: "", self.message: ""} if run else {}

    def _show(self, inputs: Updates) -> Updates:
        listed, run = self._runs.listed(), self._runs.named(inputs[self.chosen])
        names = numbered(listed)
        choices = [(name, each.folder.name) for each, name in names.items()]
        updates = {
            self.chosen: gr.update(choices=entries(listed, inputs[self._language])),
            self._others: gr.update(choices=choices, visible=bool(run and len(listed) > 1) or "hidden"),
            self._unlisted: self._describe_unlisted(run),
        }
        updates |= dict.fromkeys(self._boxes, "") | {x: gr.update(interactive=False) for x in self._buttons}
        updates |= {x: gr.update(visible=False) for x in self._occasional}
        if not run:
            hint = say("Choose a run.") if listed else say("No runs yet. Start one in the Train tab.")
            return updates | {self._status: paragraph(hint)}
        name = names.get(run, run.name)
        shown = {run: name} | {x: names[x] for x in listed if x.folder.name in (inputs[self._others] or ())}
        updates[self._title] = heading(Markup("{} <small>{}</small>").format(name, run.started))
        updates[self._curves] = describe_curves(run, shown)
        return updates | self._show_run(run, inputs[self._asked] == run.folder.name)

    def _show_run(self, run: Run, is_asked: bool) -> Updates:
        state = run.state()
        found = self._resumptions.of(run) if state not in ("running", "stopping") and run.output() else None
        is_unfinished, has_checkpoint = bool(found) and state != "finished", bool(self._resumptions.usable(run))
        can_resume = is_unfinished and bool(found and found.checkpoint)
        return {
            self._status: describe_run(run, state, resumption=found),
            self._replies: describe_replies(run),
            self._settings: describe_settings(run),
            self._log: verbatim(last_lines(run.log(), _LOG_LINES)),
            self._stop_button: gr.update(interactive=state == "running"),
            self._resume_button: gr.update(interactive=can_resume),
            self._accept_button: gr.update(visible=can_resume and run.has_changed_data()),
            self._restart_button: gr.update(interactive=is_unfinished),
            self.try_button: gr.update(interactive=has_checkpoint),
            self.evaluate_button: gr.update(interactive=has_checkpoint),
            self.further_button: gr.update(interactive=has_checkpoint),
            self.copy_button: gr.update(interactive=True),
            self._abandon_button: gr.update(visible=state == "stopping"),
            self._question: gr.update(visible=is_unfinished and is_asked),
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
