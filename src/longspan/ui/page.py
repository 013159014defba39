"""Builds the page: its three tabs, the buttons that lead between them, and the header and banners."""

import secrets
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from longspan.ui.jobs.chat import Chat
from longspan.ui.jobs.commands import Commands
from longspan.ui.jobs.progress import latest
from longspan.ui.jobs.resumption import Resumptions
from longspan.ui.jobs.runs import Run, Runs
from longspan.ui.jobs.uploads import Uploads
from longspan.ui.language import connect, language_switch, say
from longspan.ui.live import Updates, act, follow, hidden, remember
from longspan.ui.markup import explained_in, notice
from longspan.ui.runs_tab import RunsTab
from longspan.ui.train_tab import TrainTab
from longspan.ui.try_panels.picker import Picker
from longspan.ui.try_tab import TryTab
from longspan.utils.errors import Refused

STYLE = Path(__file__).with_name("style.css")
SCRIPT = Path(__file__).with_name("page.js")
# The browser's own fonts: the default theme's come from Google.
THEME = gr.themes.Default(
    primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
).set(block_title_text_color="*neutral_800", block_info_text_color="*neutral_500")

_SELECT = "tab => tab ? {__type__: 'update', selected: tab} : {__type__: 'update'}"
_OF_ONE_RUN = ("resume_from_checkpoint", "allow_changed_data", "add_version", "run_name")


def build_page(home: Path, commands: Commands) -> gr.Blocks:
    runs, uploads, resumptions = Runs(home / "runs"), Uploads(home / "uploads"), Resumptions(commands)
    with gr.Blocks(title="longspan", analytics_enabled=False) as page:
        gr.HTML(_banners(), elem_id="banners")
        with gr.Row(elem_id="top"):
            gr.HTML(Markup("<h1>longspan</h1> {}").format(say("Fine-tune language models on very long text")))
            with gr.Row(visible=False, elem_id="held") as held:
                holding, free_button = gr.HTML(), gr.Button("Free the device", size="sm", scale=0)
            language = language_switch()
        with gr.Tabs() as tabs:
            with gr.Tab("Train", id="train"):
                train = TrainTab(runs, uploads, commands)
            with gr.Tab("Runs", id="runs"):
                watch = RunsTab(runs, resumptions, language)
            with gr.Tab("Try", id="try") as tab:
                trial = TryTab(home, uploads, Picker(runs, resumptions, tab), commands)
        open_tab, open_panel = _remembered(tabs, "open-tab"), _remembered(trial.panels, "open-panel")
        _link_tabs(tabs, train, watch, trial, resumptions)

        def choose_run(inputs: Updates) -> Updates:
            """On a first visit, select the newest live run and open the Runs tab. With none, select the newest run."""
            listed = runs.listed()
            if inputs[watch.chosen] or not listed:
                return {}
            if going := next((run for run in listed if run.is_alive()), None):
                return {watch.chosen: going.folder.name} | (
                    {} if inputs[open_tab] else {tabs: gr.Tabs(selected="runs")}
                )
            return {watch.chosen: listed[0].folder.name}

        restored = remember(page, regularly=_follow_server(trial.chat, held, holding, free_button))
        restored.then(None, open_tab, tabs, js=_SELECT)
        restored.then(None, open_panel, trial.panels, js=_SELECT)
        act(restored.then, choose_run, [watch.chosen, open_tab], [watch.chosen, tabs])
        connect(language, page)
    return page


def _banners() -> Markup:
    """All the banners about the connection and uploads. page.js decides which are visible."""
    texts = {
        "offline": notice(
            "error", say("No connection to the server, so this page is not up to date. Jobs keep running.")
        ),
        "denied": notice(
            "error", say("The server's password or token has changed. Reload, or open the address that it printed.")
        ),
        "unsent": notice("error", say("The upload has failed. Try it again.")),
        "lost": notice("error", say("The server did not answer your last click. Check whether it took effect.")),
        "broken": notice("error", say("The server cannot update this page. The error is in the server's terminal.")),
        "uploading": notice("busy", say("Uploading…")),
        "waiting": notice("busy", say("Waiting for the server…")),
    }
    return Markup().join(Markup('<div class="if-{}">{}</div>').format(*each) for each in texts.items())


def _remembered(tabs: gr.Tabs, name: str) -> gr.Textbox:
    """A hidden field that holds the id of the open tab, so that a reload returns to that tab.

    A tab opens at its top, however far the previous one was scrolled.
    """
    box = hidden(name)
    for tab in tabs.children:
        tab.select(None, outputs=box, js=f"() => (scrollTo(0, 0), setTimeout(longspan.refresh), '{tab.id}')")
    return box


def _link_tabs(tabs: gr.Tabs, train: TrainTab, watch: RunsTab, trial: TryTab, resumptions: Resumptions) -> None:
    def copy_settings(inputs: Updates) -> Updates:
        run = watch.chosen_run(inputs)
        return to_form(run.options, say("The form now has the settings of the run of {time}.", time=run.started))

    def train_further(inputs: Updates) -> Updates:
        run = watch.chosen_run(inputs)
        options = {name: value for name, value in run.options.items() if name not in _OF_ONE_RUN}
        checkpoint = _result_of(run, resumptions)
        said = say("The form now goes on from {path}. Choose the data, and press Start training.", path=checkpoint)
        if (checkpoint / "adapter_config.json").exists():
            return to_form(options | {"adapters": str(checkpoint)}, said)
        return to_form(options | {"model": str(checkpoint), "model_revision": None}, said)

    def to_form(options: dict[str, Any], said: Markup) -> Updates:
        shown = {tabs: gr.Tabs(selected="train"), train.message: notice("good", said), train.started: ""}
        return train.form.fill(options) | shown

    def try_run(inputs: Updates) -> Updates:
        checkpoint = _result_of(watch.chosen_run(inputs), resumptions)
        return {tabs: gr.Tabs(selected="try"), trial.picker.checkpoint: str(checkpoint)}

    def evaluate_run(inputs: Updates) -> Updates:
        return try_run(inputs) | {trial.panels: gr.Tabs(selected="evaluate")}

    form, picker = [*train.form.fields.values(), train.message, train.started], [trial.picker.checkpoint, trial.panels]
    for button, handler, outputs in (
        (watch.copy_button, copy_settings, form),
        (watch.further_button, train_further, form),
        (watch.try_button, try_run, picker),
        (watch.evaluate_button, evaluate_run, picker),
    ):
        act(button.click, explained_in(watch.message)(handler), [watch.chosen], [tabs, watch.message, *outputs])
    # Open the Runs tab once a new run has passed its checks. Leaving the Train tab selects that run.
    train.begun.change(None, train.begun, tabs, js=f"name => ({_SELECT})(name && 'runs')")
    leaving = [tab.select for tab in tabs.children[1:]]
    script = "name => [name || {__type__: 'update'}, '']"
    gr.on(leaving, None, train.unrefused, [watch.chosen, train.awaited], js=script)


def _result_of(run: Run, resumptions: Resumptions) -> Path:
    """The checkpoint that a finished run names as its result, or else the newest. A damaged one is passed over."""
    if not (checkpoints := resumptions.usable(run)):
        raise Refused("This run has no checkpoint.")
    named = Path(latest(run.events(), "checkpoint") or "")
    return named if named in checkpoints else checkpoints[0]


def _follow_server(chat: Chat, held: gr.Row, holding: gr.HTML, free_button: gr.Button) -> Any:
    """Poll the server on every tab: show which model the chat has loaded, and reload the page after a restart."""
    identity = secrets.token_hex(8)
    server = hidden(value=identity)
    server.change(None, server, js=f"identity => {{ if (identity !== '{identity}') location.reload() }}")

    def show(_: Updates) -> Updates:
        name = chat.held()
        said = say("The chat keeps {name} loaded.", name=Path(name).name) if name else ""
        return {held: gr.update(visible=bool(name)), holding: said, server: identity}

    def free_device(_: Updates) -> Updates:
        chat.free()
        return {}

    act(free_button.click, free_device, [], [holding])
    return follow("server", show, [], [held, holding, server], seconds=2)
