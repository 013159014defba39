"""The evaluation: `longspan eval` on the run's held-out rows, against its base model, and the report that it writes."""

from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.options.evaluation import EvalOptions
from longspan.options.resolve import check_command_values
from longspan.runs.owner import read_object
from longspan.ui.form import option_field, text_field
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.folders import new_folder
from longspan.ui.jobs.uploads import Uploads
from longspan.ui.language import say
from longspan.ui.live import Updates
from longspan.ui.markup import notice, paragraph, verbatim
from longspan.ui.objective import spec_of
from longspan.ui.try_panels.command import Attempt, CommandPanel
from longspan.ui.try_panels.path_field import path_field
from longspan.ui.try_panels.picker import Picker, saved_options
from longspan.ui.values import as_typed
from longspan.utils.errors import Refused

_MORE = "More options"
# The sandbox keeps the report, which quotes the data and the replies, from running scripts and from styling the page.
_REPORT = Markup(
    """<button onclick="longspan.download(this.nextSibling.srcdoc, 'report.html')">{}</button>"""
    '<iframe sandbox title="report.html" srcdoc="{}"></iframe>'
)


class EvaluatePanel:
    def __init__(self, home: Path, uploads: Uploads, picker: Picker, commands: Commands) -> None:
        self._picker = picker
        more = dict.fromkeys(("compare", "judge_model", "max_new_tokens", "columns"), (_MORE,))
        with gr.Row():
            with gr.Column(scale=1):
                gr.HTML(paragraph(say("Asks this model and its base model the questions that the run held out.")))
                label, info = "Other rows (--val_dataset)", "Optional: rows to use in place of the held-out ones."
                self._fields = {"val_dataset": path_field(uploads, "eval-rows", label, info, "Upload rows")}
                panel = CommandPanel(commands, "eval", "Evaluate", picker.places | more | {"val_dataset": ()})
                with gr.Accordion(_MORE, open=False):
                    self._add(
                        "compare", "Compare with (--compare)", "A model or a checkpoint. Default: the base model."
                    )
                    self._add("judge_model", "Judge (--judge_model)", "Optional: a model that grades each reply.")
                    label = "Longest reply (--max_new_tokens)"
                    self._add("max_new_tokens", label, "Default: twice the longest expected answer.")
                    self._columns = option_field("columns", elem_id="eval-columns")
            with gr.Column(scale=2, elem_id="evaluation"):
                fields = [*picker.fields, *self._fields.values(), self._columns]
                panel.show_here(fields, self._read, lambda _: new_folder(home / "eval"), _describe)

    def _add(self, name: str, label: str, info: str) -> None:
        self._fields[name] = text_field(f"eval-{name}", label, info=info)

    def _read(self, inputs: Updates) -> dict[str, Any]:
        fields = {**self._fields, "columns": self._columns}
        typed = {name: text for name, field in fields.items() if (text := as_typed(name, inputs[field]))}
        options = self._picker.read(inputs, "eval")
        checkpoint, saved = saved_options(options["adapters"])
        if not (typed.get("val_dataset") or saved.get("val_dataset") or saved.get("split_dataset_ratio")):
            raise Refused(
                "This run held out no rows. Give other rows here, or set --split_dataset_ratio when you train."
            )
        if not spec_of(saved).has_head:  # a classifier's base model has no head, so it cannot be compared
            base = "base" if (checkpoint / "adapter_config.json").exists() else saved.get("model")
            options |= {"tasks": ["loss", "answers"]} | ({"compare": base} if base else {})
        check_command_values(options | typed, EvalOptions)
        return options | typed


def _describe(attempt: Attempt) -> Markup:
    saved = paragraph(say("Saved in {path}", path=attempt.folder))
    try:
        report = _REPORT.format(say("Download the report"), (attempt.folder / "report.html").read_text())
    except OSError:  # a classifier gets only tables
        return verbatim(attempt.job.output().stdout) + saved
    return _describe_verdict(read_object(attempt.folder / "eval.json")) + report + saved


def _describe_verdict(result: dict[str, Any]) -> Markup:
    """The verdict on the main score, in both languages. The report, which has the figures, is only in English."""
    other = Path(result.get("compared", {}).get("model", "")).name
    match next((each["verdict"] for each in result.get("differences", {}).values()), None):
        case "better":
            return notice("good", say("By the main score, it is better than the other model ({name}).", name=other))
        case "worse":
            return notice("error", say("By the main score, it is worse than the other model ({name}).", name=other))
        case "within noise":
            return notice("warning", say("The two models differ by no more than the noise."))
        case "too few":
            return notice("warning", say("There are too few rows or documents to tell the two models apart."))
    return Markup()
