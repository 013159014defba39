"""The page: three tabs, and what leads from one to another."""

from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component
from markupsafe import Markup

from longspan.options.resolve import check_values, complete
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.runs import Runs
from longspan.ui.language import connect, language_switch, say
from longspan.ui.markup import explained_in
from longspan.ui.runs_tab import RunsTab
from longspan.ui.train_tab import TrainTab
from longspan.ui.try_tab import TryTab

STYLE = Path(__file__).with_name("style.css")
# The browser's own fonts: the default theme's come from Google.
THEME = gr.themes.Default(
    primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
).set(block_title_text_color="*neutral_800", block_info_text_color="*neutral_500")


def build_page(home: Path, commands: Commands) -> gr.Blocks:
    runs = Runs(home / "runs")
    with gr.Blocks(title="longspan", analytics_enabled=False) as page:
        with gr.Row(elem_id="top"):
            gr.HTML(Markup("<h1>longspan</h1> {}").format(say("Fine-tune language models on very long text")))
            language = language_switch()
        with gr.Tabs() as tabs:
            with gr.Tab("Train", id="train"):
                train = TrainTab(home, commands)
            with gr.Tab("Runs", id="runs"):
                watch = RunsTab(runs, language, page)
            with gr.Tab("Try", id="try") as tab:
                TryTab(home, runs, commands, tab)
        fields = set(train.form.fields.values())

        @explained_in(train.message)
        def start(inputs: dict[Component, Any]) -> dict[Any, Any]:
            options = train.form.read(inputs)
            if "resume_from_checkpoint" not in options:  # a checkpoint names the model and the data by itself
                complete(check_values(options)[0])
            chosen = watch.choose(runs.start(options), inputs[language])
            return {tabs: gr.Tabs(selected="runs"), watch.chosen: chosen, train.message: ""}

        def copy_settings(name: str) -> dict[Any, Any]:
            run = runs.named(name)
            return {tabs: gr.Tabs(selected="train")} | (train.form.fill(run.options) if run else {})

        def show_live_run() -> Any:
            return gr.Tabs(selected="runs") if any(run.is_alive() for run in runs.all()) else gr.skip()

        page.load(show_live_run, outputs=tabs, show_progress="hidden")
        train.start_button.click(
            start, fields | {language}, {tabs, watch.chosen, train.message}, show_progress="hidden"
        )
        watch.copy_button.click(copy_settings, watch.chosen, {tabs, *fields}, preprocess=False, show_progress="hidden")
        connect(language, page)
    return page
