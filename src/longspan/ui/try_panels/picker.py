"""The Try tab's choice of checkpoint, and the options for loading it. A new checkpoint never changes the choice."""

import os
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.options.commands import COMMANDS
from longspan.runs.best import choose_checkpoint
from longspan.runs.names import ARGUMENTS
from longspan.runs.owner import read_object
from longspan.ui.form import option_field
from longspan.ui.jobs.resumption import Resumptions
from longspan.ui.jobs.runs import Runs
from longspan.ui.language import say
from longspan.ui.live import Updates, act, follow, hidden
from longspan.ui.markup import notice
from longspan.ui.values import SIZE, choices, from_fields, to_fields
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import collected

_TITLE = "Loading options"
_LEFT_OUT = ("dataset", "val_dataset", "columns", "strict", "join_files", SIZE)  # data set and multi-device flags
_IF_EMPTY = "(chosen, newest) => chosen || !newest ? {__type__: 'update'} : newest"
_OF_CHECKPOINT: dict[str, dict[str, Any]] = {  # how these fields differ from the training form's
    "model": {"info": "The base model, if it has moved since training."},
    "max_length": {"info": "Most tokens in a prompt and its reply. Default: the model's limit."},
    "read_pdf": {
        "info": "Whether a PDF is read as text or as page images. Default: as in training.",
        "choices": [("-", ""), *choices("read_pdf")],
        "value": "",
    },
}


class Picker:
    def __init__(self, runs: Runs, resumptions: Resumptions, tab: gr.Tab) -> None:
        self._runs, self._resumptions = runs, resumptions
        self.checkpoint = gr.Dropdown(
            [],
            value="",
            label="Checkpoint (--adapters)",
            info="One of your runs' checkpoints, or the path of any other.",
            allow_custom_value=True,
            interactive=True,
            elem_id="checkpoint",
            elem_classes="takes-text",
        )
        self._warning = gr.HTML(elem_id="checkpoint-warning")
        self._options = {}
        with gr.Accordion(_TITLE, open=False), gr.Row(elem_classes="options"):
            for name in (name for name in COMMANDS["infer"].uses or () if name not in _LEFT_OUT):
                self._options[name] = option_field(name, elem_id=f"try-{name}", **_OF_CHECKPOINT.get(name, {}))
        self.fields = [self.checkpoint, *self._options.values()]
        self.places = {"adapters": ()} | dict.fromkeys(self._options, (_TITLE,))
        follow("checkpoints", self._show, [self.checkpoint], [self.checkpoint, self._warning], seconds=2)
        self._newest = hidden()
        listed = act(tab.select, self._find_newest, [], [self._newest])
        listed.then(None, [self.checkpoint, self._newest], self.checkpoint, js=_IF_EMPTY)

    def read(self, inputs: Updates, command: str) -> dict[str, Any]:
        """The chosen checkpoint as `adapters`, and those loading options that `command` accepts."""
        if not (checkpoint := (inputs[self.checkpoint] or "").strip()):
            raise Refused("No checkpoint was chosen. Train a model first, or type the path of a checkpoint-N folder.")
        if _is_gone(checkpoint):
            raise Refused(f"There is no such folder. It may have been moved or deleted.\n{checkpoint}")
        typed = {name: inputs[field] for name, field in self._options.items() if name in (COMMANDS[command].uses or ())}
        reading = {"read_pdf": typed["read_pdf"]} if typed.get("read_pdf") else {}  # `from_fields` drops a default
        return {"adapters": checkpoint} | reading | from_fields(to_fields({}) | typed)

    def _listed(self) -> list[str]:
        return list(dict.fromkeys(str(path) for run in self._runs.all() for path in self._resumptions.usable(run)))

    def _find_newest(self, _: Updates) -> Updates:
        return {self._newest: next(iter(self._listed()), "")}

    def _show(self, inputs: Updates) -> Updates:
        chosen, warning = (inputs[self.checkpoint] or "").strip(), Markup()
        if chosen and _is_gone(chosen):
            warning = notice("warning", say("There is no such folder. It may have been moved or deleted."))
        return {self.checkpoint: gr.update(choices=self._listed()), self._warning: warning}


def saved_options(name: str) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that `name` means, which may be a run's folder, and the options that it was trained with."""
    with collected():  # the command says which checkpoint it has chosen
        checkpoint = choose_checkpoint(user_path(name))
    return checkpoint, read_object(checkpoint / ARGUMENTS)


def _is_gone(checkpoint: str) -> bool:
    """Whether the checkpoint's folder is missing. `Path.is_dir` would raise for a name that is too long."""
    return not os.path.isdir(user_path(checkpoint))  # noqa: PTH112
