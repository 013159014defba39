"""The Try tab: a checkpoint, and a panel for each thing that can be done with it."""

from pathlib import Path

import gradio as gr

from longspan.ui.jobs.chat import Chat
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.uploads import Uploads
from longspan.ui.try_panels.ask import AskPanel
from longspan.ui.try_panels.evaluate import EvaluatePanel
from longspan.ui.try_panels.export import ExportPanel
from longspan.ui.try_panels.needle import NeedlePanel
from longspan.ui.try_panels.picker import Picker


class TryTab:
    def __init__(self, home: Path, uploads: Uploads, picker: Picker, commands: Commands) -> None:
        self.picker, self.chat = picker, Chat(commands)
        with gr.Tabs(elem_id="panels") as self.panels:
            with gr.Tab("Ask", id="ask"):
                AskPanel(uploads, picker, self.chat)
            with gr.Tab("Evaluate", id="evaluate"):
                EvaluatePanel(home, uploads, picker, commands)
            with gr.Tab("Needle test", id="needle"):
                NeedlePanel(home, uploads, picker, commands)
            with gr.Tab("Export", id="export"):
                ExportPanel(picker, commands)
