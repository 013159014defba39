"""The Train tab: the form, the Check and Start buttons, and saving and loading YAML."""

from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.options.resolve import check_values, complete
from longspan.ui.check import describe_check
from longspan.ui.form import Form
from longspan.ui.jobs.checks import Checks
from longspan.ui.jobs.commands import Commands, last_lines
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.jobs.uploads import Upload, Uploads
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input, follow, hidden, on_upload
from longspan.ui.markup import explained_in, failure, notes, notice, paragraph, verbatim
from longspan.ui.values import SIZE, code_in, command_line, from_yaml, to_yaml, training_words
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

_DOWNLOAD = "text => (text && longspan.download(text, 'longspan.yaml'), '')"


class TrainTab:
    def __init__(self, runs: Runs, uploads: Uploads, commands: Commands) -> None:
        self._runs, self._uploads, self._checks = runs, uploads, Checks(commands)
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
                    self._load_button = gr.Button("Load YAML", size="md")
            with gr.Column(elem_id="beside"):
                with gr.Row():
                    self._check_button = gr.Button("Check")
                    self.start_button = gr.Button("Start training", variant="primary")
                    self._cancel_button = gr.Button("Cancel", interactive=False, scale=0, min_width=110)
                self.message = gr.HTML(elem_id="train-message")
                self._remarks = gr.HTML(elem_id="remarks")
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
        data = [self.form.fields["dataset"], self.form.fields["media_dir"]]
        on_upload(self.form.upload_files, "files", explained(self._add_data), data, [*data, message])
        on_upload(self.form.upload_folder, "folder", explained(self._add_data), data, [*data, message])
        on_upload(self._load_button, "file", explained(self._load), [], [*fields, message])
        saved = act(self._save_button.click, explained(self._save), fields, [self._yaml, message])
        saved.then(None, self._yaml, self._yaml, js=_DOWNLOAD)
        clear_on_input(message, fields)
        boxes = [self._command, self._remarks, self._starting, self._report, self.unrefused, self.begun]
        controls = [self._cancel_button, self.form.fields[SIZE], *self.form.sections.values()]
        follow("train", self._show, [*fields, *jobs, self.awaited], boxes + controls)

    def _read(self, inputs: Updates) -> tuple[dict[str, Any], list[str]]:
        """The form's options, with each data set once, and the data sets that were left out for that."""
        options = self.form.read(inputs)
        kept, repeats = self._uploads.once_each(options.get("dataset", []))
        return options | {"dataset": kept} if repeats else options, repeats

    def _show(self, inputs: Updates) -> Updates:
        try:
            options, repeats = self._read(inputs)
            command = command_line(training_words(options))
        except Refused as error:
            options, repeats, command = {}, [], "\n".join(f"# {line}" for line in str(error).splitlines())
        check, run = self._checks.named(inputs[self._check_name]), self._runs.named(inputs[self.started])
        is_over = bool(run and run.never_began())
        if run and is_over and run.state() == "failed":  # the run's error replaces the check
            report = Markup()
        elif check:
            report = describe_check(check, check.options != options, self.form.places)
        else:
            report = paragraph(
                say("Name a model and data. Check then shows what would be learnt, and whether it fits.")
            )
        is_busy = bool(check and check.job.is_alive()) or _is_starting(run)
        return self.form.layout(inputs) | {
            self._command: command,
            self._remarks: Markup().join(map(_describe_repeat, repeats)) + _describe_unseen(options),
            self._report: report,
            self._starting: self._describe_start(run, run.options == options) if run else "",
            self.unrefused: "" if is_over else inputs[self.awaited],
            self.begun: inputs[self.awaited] if run and run.output() else "",
            self._cancel_button: gr.update(interactive=is_busy),
        }

    def _describe_start(self, run: Run, is_of_form: bool) -> Markup:
        """Draw the state of the run that Start launched. `is_of_form` says whether the form still has its options.

        A run checks all that it can before it loads weights or writes files, so the page only shows the outcome.
        """
        if _is_starting(run):
            printed = last_lines(run.log().partition("\n")[2], 3)
            return notice("busy", say("Checking the model, the data and the output folder…")) + verbatim(printed)
        if run.never_began() and run.state() == "failed":
            return failure(say("No run was started."), run.error(), self.form.places, is_outdated=not is_of_form)
        if not is_of_form:
            return Markup()
        if not run.never_began():
            return paragraph(say("These settings were started at {time}. See the Runs tab.", time=run.started))
        return notice("warning", say("Cancelled. No run was started."))

    def _check(self, inputs: Updates) -> Updates:
        name = self._checks.start(self._read(inputs)[0], replacing=inputs[self._check_name])
        started = inputs[self.started] if _is_starting(self._runs.named(inputs[self.started])) else ""
        return {self.message: "", self._check_name: name, self.started: started}

    def _start(self, inputs: Updates) -> Updates:
        options, _ = self._read(inputs)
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

    def _add_data(self, files: list[Upload], inputs: Updates) -> Updates:
        """Documents stay in one folder with the files that were chosen with them, since those may name them."""
        dataset, media_dir, said = self.form.fields["dataset"], self.form.fields["media_dir"], Markup()
        listed = [line.strip() for line in inputs[dataset].splitlines() if line.strip()]
        are_one = not files or any(file.is_document or len(file.name.parts) > 1 for file in files)
        for group in [files] if are_one else [[file] for file in files]:
            count, kept = len(listed), self._uploads.keep(group)
            listed, repeats = self._uploads.once_each(self._uploads.added(listed, kept))
            name = Path(kept).name
            if kept in repeats:
                said += _describe_repeat(kept)
            elif len(listed) > count:
                said += notice("good", say("Uploaded {name}.", name=name))
            else:
                replaced = say("Uploaded {name}, in place of the one with its name or content.", name=name)
                said += notice("warning", replaced)
        updates: Updates = {self.message: said}
        if not inputs[media_dir].strip() or self._uploads.holds(inputs[media_dir]):
            if documents := self._uploads.documents_among(listed):  # the sheet was uploaded apart from its documents
                listed.remove(documents)
            if documents or are_one:  # documents that were uploaded earlier must not stand in for the new ones
                updates[media_dir] = documents or ""
        return updates | {dataset: "\n".join(listed)}

    def _load(self, files: list[Upload], _: Updates) -> Updates:
        options, notices = from_yaml(files[0].path, name := files[0].name.name)
        loaded = notice("good", say("Loaded {name}.", name=name))
        return self.form.fill(options) | {self.message: loaded + notes(notices)}

    def _save(self, inputs: Updates) -> Updates:
        return {self._yaml: to_yaml(self._read(inputs)[0]), self.message: ""}


def _describe_repeat(name: str) -> Markup:
    return notice("warning", say("{name} is already among the data, and counts once.", name=Path(name).name))


def _describe_unseen(options: dict[str, Any]) -> Markup:
    """What an upload or a loaded file may have set out of sight, under Advanced settings."""
    report = Markup()
    if code := code_in(options):
        said = say("These settings run Python code on the server. Go on only if you trust it:")
        report += notice("warning", Markup("\n").join([said, *code]))
    if folder := options.get("media_dir"):
        report += paragraph(say("The documents that rows name are taken from {path} (--media_dir).", path=folder))
    return report


def _is_starting(run: Run | None) -> bool:
    return bool(run and run.is_alive() and not run.output())
