"""The training form: a field for every option of `sft`, made from the schema. Each label shows its flag."""

from typing import Any

import gradio as gr
from gradio.components import Component

from longspan.options.kinds import forms, takes_several
from longspan.options.schema import GROUPS, SftOptions
from longspan.ui.language import option_help
from longspan.ui.objective import CHOICES, LABEL, OBJECTIVE, TASK, from_choice, spec_of
from longspan.ui.values import SHARE_ROWS, SIZE, VERBATIM, as_text, choices, from_fields, is_switch, to_fields

_ADVANCED = "Advanced settings"
_TITLES = {"Preference": "Preference tuning", "Ranks": "Parallel strategy", "Length": "Memory and speed"}
# These fields appear below the Objective list, once an objective that needs them is chosen.
_OF_AN_OBJECTIVE = {"reward_funcs": "Rewards (--reward_funcs)", "teacher_model": "Teacher (--teacher_model)"}


class Form:
    """The form's fields. Creating a `Form` adds them to the current Gradio container."""

    def __init__(self) -> None:
        self.fields: dict[str, Component] = {}
        self.places: dict[str, tuple[str, ...]] = {}
        self.sections: dict[str, gr.Column] = {}
        self._add("model", label="Model (--model)", placeholder="e.g. Qwen/Qwen2.5-7B-Instruct")
        self._add("dataset", label="Training data (--dataset)", placeholder="e.g. train.jsonl (several: one to a line)")
        with gr.Row():
            self.upload_files = gr.Button("Upload data files", size="sm")
            self.upload_folder = gr.Button("Upload a folder of documents and questions", size="sm")
        with gr.Row():
            self._add("tuner_type", label="Tuning type (--tuner_type)")
            info = "What the model learns from, or what it becomes."
            self._add(OBJECTIVE, label=LABEL, info=info, choices=CHOICES)
            self.places[TASK] = ()
        for name, label in _OF_AN_OBJECTIVE.items():
            with gr.Column(visible=False) as self.sections[name]:
                self._add(name, label=label)
        with gr.Row():
            self._add("max_length", label="Longest row (--max_length)", placeholder="e.g. 32k")
            self._add(
                "split_dataset_ratio",
                label="Share held out (--split_dataset_ratio)",
                info="Rows that are not trained on, so that the model can be evaluated on them.",
                placeholder="e.g. 0.1",
            )
        with gr.Row():
            self._add("output_dir", label="Output folder (--output_dir)")
            self._add(
                "adapters",
                label="Go on from an adapter (--adapters)",
                info="A checkpoint to train further. The Model field may then stay empty.",
            )
        self._add_advanced()

    def _add_advanced(self) -> None:
        with gr.Accordion(_ADVANCED, open=False):
            for key, group in GROUPS.items():
                with gr.Accordion(title := _TITLES.get(key, key), open=False):
                    names = [name for name in group.model_fields if name not in self.places]
                    if SIZE in names:
                        self._add_sequence_parallelism()
                    with gr.Row(elem_classes="options"):
                        for name in (name for name in names if name != SIZE):
                            self._add(name)
                    self.places |= dict.fromkeys(names, (_ADVANCED, title))

    def read(self, inputs: dict[Component, Any]) -> dict[str, Any]:
        return from_fields({name: inputs[field] for name, field in self.fields.items()})

    def fill(self, options: dict[str, Any]) -> dict[Component, Any]:
        """Updates that set the form to `options`. Every other field is reset, so no old value remains."""
        return {self.fields[name]: value for name, value in to_fields(options).items()}

    def layout(self, inputs: dict[Component, Any]) -> dict[Any, Any]:
        """Updates that show or enable the fields which depend on others. A field with a value is never hidden."""
        flags = spec_of(from_choice(inputs[self.fields[OBJECTIVE]])).flags
        updates: dict[Any, Any] = {self.fields[SIZE]: gr.update(interactive=inputs[self.fields[SHARE_ROWS]])}
        for name, section in self.sections.items():
            updates[section] = gr.update(visible=name in flags or bool(inputs[self.fields[name]]))
        return updates

    def _add_sequence_parallelism(self) -> None:
        with gr.Row(elem_classes="options"):
            self.fields[SHARE_ROWS] = gr.Checkbox(
                label="Enable sequence parallelism (Ulysses)",
                info="Several devices share each row, so that longer rows fit.",
                elem_id=SHARE_ROWS,
            )
            self._add(SIZE, label="Number of devices (--sequence_parallel_size)", interactive=False)

    def _add(self, name: str, **changes: Any) -> None:
        self.fields[name], self.places[name] = option_field(name, **changes), ()


def text_field(name: str, label: str, value: str = "", **more: Any) -> gr.Textbox:
    """Create a box of one line. Its value survives a reload, under `name`."""
    return gr.Textbox(value, label=label, max_lines=1, interactive=True, elem_id=name, **more)


def option_field(name: str, **changes: Any) -> Component:
    """Create the field for an option. Numbers get a text box, so that only the schema validates them."""
    common = {"value": to_fields({})[name], "label": f"--{name}", "info": option_help(name), "elem_id": name}
    common["interactive"] = True
    default = SftOptions.model_fields[name].default
    if is_switch(name):
        return gr.Checkbox(**common | changes)
    if listed := choices(name):
        is_open = listed != forms(name)
        unset = [("-", "")] if default is None else []
        shape = {"choices": [*unset, *listed], "allow_custom_value": is_open, "filterable": is_open}
        shape |= {"elem_classes": "takes-text"} if is_open else {}
        return gr.Dropdown(**common | shape | changes)
    is_tall = takes_several(name) or name in VERBATIM
    hint = as_text(default) or "One to a line" * takes_several(name)
    shape = {"lines": 2 if is_tall else 1, "max_lines": 8 if is_tall else 1, "placeholder": hint}
    return gr.Textbox(**common | shape | changes)
