"""What the evaluation, the needle test and the export share: one command at a time, and the last 4 results."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component
from markupsafe import Markup

from longspan.ui.jobs.commands import Commands, Job, last_lines
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input, follow
from longspan.ui.markup import Places, explained_in, failure, notes, notice, paragraph, verbatim
from longspan.ui.values import to_flags
from longspan.utils.errors import Refused

_KEPT = 4


@dataclass
class Attempt:
    options: dict[str, Any]
    folder: Path
    job: Job
    report: Markup | None = None  # drawn once, when the job has succeeded


class CommandPanel:
    """Start and Cancel buttons, added to the current Gradio container. `show_here` says where the results go."""

    def __init__(self, commands: Commands, command: str, button: str, places: Places, name: str = "") -> None:
        self._commands, self._command, self._places = commands, command, places
        self._name = name or command
        self._attempts: list[Attempt] = []  # newest first
        self._lock = threading.Lock()
        with gr.Row():
            self._start_button = gr.Button(button, variant="primary")
            self._cancel_button = gr.Button("Cancel", interactive=False)
        self._message = gr.HTML(elem_id=f"{self._name}-message")

    def show_here(
        self,
        fields: Sequence[Component],
        read: Callable[[Updates], dict[str, Any]],
        choose_folder: Callable[[dict[str, Any]], Path],
        describe: Callable[[Attempt], Markup],
    ) -> None:
        """Add the results to the current container, and wire up the buttons.

        `read` returns the command's options, and `describe` draws a successful attempt.
        """
        progress, results = gr.HTML(), gr.HTML()  # apart, so that progress does not redraw a report that is being read

        def start_command(inputs: Updates) -> Updates:
            self._start(read(inputs), choose_folder)
            return {self._message: ""}

        def cancel_command(_: Updates) -> Updates:
            for attempt in self._attempts:
                attempt.job.cancel()
            return {}

        def show(_: Updates) -> Updates:
            is_busy = any(attempt.job.is_alive() for attempt in self._attempts)
            return {
                progress: Markup().join(self._describe(x) for x in self._attempts if x.job.state() != "done"),
                self._start_button: gr.update(interactive=not is_busy),
                self._cancel_button: gr.update(interactive=is_busy),
            }

        def show_results(_: Updates) -> Updates:
            done = [attempt for attempt in self._attempts if attempt.job.state() == "done"]
            for attempt in (attempt for attempt in done if not attempt.report):
                attempt.report = _titled(attempt, describe(attempt) + notes(attempt.job.output().notes))
            return {results: Markup().join(attempt.report or "" for attempt in done)}

        act(self._start_button.click, explained_in(self._message, self._places)(start_command), fields, [self._message])
        act(self._cancel_button.click, cancel_command, [], [self._message])
        clear_on_input(self._message, fields)
        follow(self._name, show, [], [progress, self._start_button, self._cancel_button])
        follow(f"{self._name}_results", show_results, [], [results])

    def _start(self, options: dict[str, Any], choose_folder: Callable[[dict[str, Any]], Path]) -> None:
        with self._lock:
            if going := next((attempt for attempt in self._attempts if attempt.job.is_alive()), None):
                if going.options == options:  # a second click
                    return
                raise Refused("The previous job on this tab is still running. Wait for it, or cancel it.")
            folder = choose_folder(options)
            job = self._commands.start([self._command, *to_flags(options | {"output_dir": str(folder)})])
            done = [attempt for attempt in self._attempts if attempt.job.state() == "done"]
            self._attempts = [Attempt(options, folder, job), *done][:_KEPT]

    def _describe(self, attempt: Attempt) -> Markup:
        state, output = attempt.job.state(), attempt.job.output()
        match state:
            case "cancelling":
                report = notice("busy", say("Cancelling…"))
            case "cancelled":
                report = notice("warning", say("Cancelled."))
            case "failed":
                report = failure(say("Failed."), output.error, self._places)
            case _:
                report = notice("busy", say("Working…")) + verbatim(last_lines(output.stderr, 4))
        return _titled(attempt, report)


def _titled(attempt: Attempt, report: Markup) -> Markup:
    title = paragraph(say("Checkpoint: {path}", path=attempt.options["adapters"]))
    return Markup("<section>{}{}</section>").format(title, report)
