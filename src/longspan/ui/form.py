"""A field for every option of `sft`, made from the schema."""

from typing import Any

import gradio as gr
from gradio.components import Component

from longspan.options.kinds import forms, takes_several
from longspan.options.schema import GROUPS, SftOptions
from longspan.ui.language import option_help
from longspan.ui.values import SHARE_ROWS, SIZE, VERBATIM, as_text, choices, from_fields, is_switch, to_fields

_TITLES = {"Preference": "Preference tuning", "Ranks": "Parallel strategy", "Length": "Memory and speed"}


class Form:
    """It draws itself where it is made."""

    def __init__(self) -> None:
        self.fields: dict[str, Component] = {}
        self._untouched = to_fields({})
        self._add("model", label="Model", placeholder="e.g. Qwen/Qwen2.5-7B-Instruct")
        self._add("dataset", label="Training data", placeholder="e.g. train.jsonl (several: one to a line)")
        self.upload = gr.UploadButton("Upload data files", file_count="multiple", size="sm")
        with gr.Row():
            self._add("tuner_type", label="Tuning type")
            self._add("max_length", label="Longest row (max_length)", placeholder="e.g. 32768")
        self._add("output_dir", label="Output folder")
        self._add_advanced()

    def _add_advanced(self) -> None:
        with gr.Accordion("Advanced settings", open=False):
            for title, group in GROUPS.items():
                with gr.Accordion(_TITLES.get(title, title), open=False):
                    if SIZE in group.model_fields:
                        self._add_sequence_parallelism()
                    with gr.Row(elem_classes="options"):
                        for name in group.model_fields:
                            if name not in self.fields:
                                self._add(name)

    def read(self, inputs: dict[Component, Any]) -> dict[str, Any]:
        return from_fields({name: inputs[field] for name, field in self.fields.items()})

    def fill(self, options: dict[str, Any]) -> dict[Component, Any]:
        """Updates for all fields, so that nothing is left of what the form held."""
        values = to_fields(options)
        updates = {self.fields[name]: value for name, value in values.items()}
        return updates | {self.fields[SIZE]: gr.update(value=values[SIZE], interactive=values[SHARE_ROWS])}

    def _add_sequence_parallelism(self) -> None:
        with gr.Row(elem_classes="options"):
            switch = self.fields[SHARE_ROWS] = gr.Checkbox(
                label="Enable sequence parallelism (Ulysses)",
                info="Several devices share each row, so that longer rows fit.",
            )
            self._add(SIZE, label="Number of devices", interactive=False)
        switch.input(lambda on: gr.update(interactive=on), switch, self.fields[SIZE], show_progress="hidden")

    def _add(self, name: str, **changes: Any) -> None:
        """Numbers are typed as text, so the schema alone says which are allowed."""
        common = {"value": self._untouched[name], "label": name, "info": option_help(name), "elem_id": name}
        default = SftOptions.model_fields[name].default
        if is_switch(name):
            self.fields[name] = gr.Checkbox(**common | changes)
        elif listed := choices(name):
            is_open = listed != forms(name)
            unset = [("-", "")] if default is None else []
            self.fields[name] = gr.Dropdown(
                [*unset, *listed], allow_custom_value=is_open, filterable=is_open, **common | changes
            )
        else:
            is_tall = takes_several(name) or name in VERBATIM
            hint = as_text(default) or "One to a line" * takes_several(name)
            shape = {"lines": 2 if is_tall else 1, "max_lines": 8 if is_tall else 1, "placeholder": hint}
            self.fields[name] = gr.Textbox(**common | shape | changes)
