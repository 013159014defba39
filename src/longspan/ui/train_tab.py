"""The Train tab: the form, the Check and Start buttons, and saving and loading YAML."""

from pathlib import Path

import gradio as gr
from markupsafe import Markup

from longspan.options.resolve import check_values, complete
from longspan.ui.check import describe_check
from longspan.ui.form import Form
from longspan.ui.jobs.checks import Checks
from longspan.ui.jobs.commands import Commands, last_lines
from longspan.ui.jobs.folders import keep_upload, with_upload
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input, follow, hidden
from longspan.ui.markup import explained_in, failure, notes, notice, paragraph, verbatim
from longspan.ui.values import SHARE_ROWS, SIZE, command_line, from_yaml, to_yaml, training_words
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

# The browser creates the YAML download itself, so that the server never has to serve files.
_DOWNLOAD = """text => {
    const link = {href: URL.createObjectURL(new Blob([text])), download: "longspan.yaml"};
    if (text) Object.assign(document.createElement("a"), link).click();
    return "";
}"""


class TrainTab:
    def __init__(self, home: Path, commands: Commands) -> None:
        self._home, self._checks, self._runs = home, Checks(commands), Runs(home / "runs")
        with gr.Row():
            with gr.Column():
                self.form = Form()
                self._command = gr.Textbox(
                    "longspan sft",
                    label="The same on the command line",
                    interactive=False,
                    buttons=["copy"],
                )
                with gr.Row():
                    self._save_button = gr.Button("Save as YAML", size="md")
                    self._load_button = gr.UploadButton("Load YAML", size="md")
            with gr.Column(elem_id="beside"):
                with gr.Row():
                    self._check_button = gr.Button("Check")
                    self.start_button = gr.Button("Start training", variant="primary")
                    self._cancel_button = gr.Button("Cancel", interactive=False, scale=0, min_width=110)
                self.message = gr.HTML(elem_id="train-message")
                self._starting = gr.HTML(elem_id="starting")
                self._report = gr.HTML(elem_id="report")
        self._yaml, self._check_name = hidden(), hidden("check-name")
        self.started = hidden("started-run")  # the run that Start has launched
        self.awaited = hidden()  # that run's name, until the user leaves the tab
        # `unrefused` is `awaited` unless that run has failed its checks. `begun` is `awaited` once it has passed them.
        self.unrefused, self.begun = hidden(), hidden()
        self._connect()

    def _connect(self) -> None:
        fields, message = list(self.form.fields.values()), self.message
        explained, jobs = explained_in(message, self.form.places), [self._check_name, self.started]
        act(self._check_button.click, explained(self._check), fields + jobs, [message, *jobs])
        act(self.start_button.click, explained(self._start), fields, [message, self.started, self.awaited])
        act(self._cancel_button.click, self._cancel, jobs, [message])
        dataset, upload, load = self.form.fields["dataset"], self.form.upload, self._load_button
        act(upload.upload, explained(self._add_data), [upload, dataset], [dataset, message])
        act(load.upload, explained(self._load), [load], [*fields, message])
        saved = act(self._save_button.click, explained(self._save), fields, [self._yaml, message])
        saved.then(None, self._yaml, self._yaml, js=_DOWNLOAD)
        clear_on_input(message, fields)
        boxes = [self._command, self._starting, self._report, self.unrefused, self.begun]
        controls = [self._cancel_button, self.form.fields[SIZE]]
        follow("train", self._show, [*fields, *jobs, self.awaited], boxes + controls)

    def _show(self, inputs: Updates) -> Updates:
        try:
            options = self.form.read(inputs)
            command = command_line(training_words(options))
        except Refused as error:
            options, command = {}, "\n".join(f"# {line}" for line in str(error).splitlines())
        check, run = self._checks.named(inputs[self._check_name]), self._runs.named(inputs[self.started])
        is_over = bool(run and run.never_began())
        if run and is_over and run.options == options and run.state() == "failed":  # the run's error replaces the check
            report = Markup()
        elif check:
            report = describe_check(check, check.options != options, self.form.places)
        else:
            report = paragraph(
                say("Name a model and data. Check then shows what would be learnt, and whether it fits.")
            )
        is_busy = bool(check and check.job.is_alive()) or _is_starting(run)
        return {
            self._command: command,
            self._report: report,
            self._starting: self._describe_start(run, run.options == options) if run else "",
            self.unrefused: "" if is_over else inputs[self.awaited],
            self.begun: inputs[self.awaited] if run and run.output() else "",
            self._cancel_button: gr.update(interactive=is_busy),
            self.form.fields[SIZE]: gr.update(interactive=inputs[self.form.fields[SHARE_ROWS]]),
        }

    def _describe_start(self, run: Run, is_of_form: bool) -> Markup:
        """Draw the state of the run that Start launched. `is_of_form` says whether the form still has its options.

        A run checks all that it can before it loads weights or writes files, so the page only shows the outcome.
        """
        if _is_starting(run):
            printed = last_lines(run.log().partition("\n")[2], 3)
            return notice("busy", say("Checking the model, the data and the output folder…")) + verbatim(printed)
        if not is_of_form:
            return Markup()
        if not run.never_began():
            return paragraph(say("These settings were started at {time}. See the Runs tab.", time=run.started))
        if run.state() == "stopped":
            return notice("warning", say("Cancelled. No run was started."))
        return failure(say("No run was started."), run.error(), self.form.places)

    def _check(self, inputs: Updates) -> Updates:
        name = self._checks.start(self.form.read(inputs), replacing=inputs[self._check_name])
        started = inputs[self.started] if _is_starting(self._runs.named(inputs[self.started])) else ""
        return {self.message: "", self._check_name: name, self.started: started}

    def _start(self, inputs: Updates) -> Updates:
        options = self.form.read(inputs)
        if "resume_from_checkpoint" not in options:  # a checkpoint names the model and the data by itself
            with collected():  # the run gives these notices itself
                complete(check_values(options))
        name = self._runs.start_once(options).folder.name
        return {self.message: "", self.started: name, self.awaited: name}

    def _cancel(self, inputs: Updates) -> Updates:
        if check := self._checks.named(inputs[self._check_name]):
            check.job.cancel()
        if (run := self._runs.named(inputs[self.started])) and _is_starting(run):
            run.stop()
        return {self.message: ""}

    def _add_data(self, inputs: Updates) -> Updates:
        dataset, said = self.form.fields["dataset"], Markup()
        listed = [line.strip() for line in inputs[dataset].splitlines() if line.strip()]
        for upload in inputs[self.form.upload]:
            count, name = len(listed), Path(upload["path"]).name
            listed = with_upload(listed, keep_upload(self._home, upload["path"]))
            if len(listed) > count:
                said += notice("good", say("Uploaded {name}.", name=name))
            else:
                said += notice(
                    "warning", say("Uploaded {name}, in place of the one with its name or content.", name=name)
                )
        return {dataset: "\n".join(listed), self.message: said}

    def _load(self, inputs: Updates) -> Updates:
        options, notices = from_yaml(path := Path(inputs[self._load_button]["path"]))
        loaded = notice("good", say("Loaded {name}.", name=path.name))
        return self.form.fill(options) | {self.message: loaded + notes(notices)}

    def _save(self, inputs: Updates) -> Updates:
        return {self._yaml: to_yaml(self.form.read(inputs)), self.message: ""}


def _is_starting(run: Run | None) -> bool:
    return bool(run and run.is_alive() and not run.output())
