"""How the page and the server talk. `page.js` is the browser's half.

A button only tells the server what to do (`act`). The server keeps all job state, and the page polls it for what to
show (`follow`). Every request is short, so a reload or a network cut interrupts nothing. What the user has typed or
chosen stays in the browser (`remember`).
"""

import hashlib
import json
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import gradio as gr
from gradio.components import Component
from gradio.utils import get_upload_folder

from longspan.ui.jobs.uploads import Upload

Updates = dict[Component, Any]
Handler = Callable[[Updates], Updates]


def act(trigger: Any, handler: Handler, inputs: Collection[Component], outputs: Collection[Component]) -> Any:
    """Call `handler` when `trigger` fires, and then refresh every view. `handler` must return at once."""
    return _connect(trigger, "act", handler, inputs, outputs)


def on_upload(
    button: gr.Button,
    manner: Literal["file", "files", "folder"],
    handler: Callable[[list[Upload], Updates], Updates],
    inputs: Collection[Component],
    outputs: Collection[Component],
) -> None:
    """Make `button` upload what the user chooses, and then call `handler` with those files.

    Gradio's own button would drop the files' folders and some characters of their names, by which rows find them.
    """
    sent = hidden()

    def uploaded(values: Updates) -> Updates:
        files = read_uploads(values[sent])
        return {} if files is None else handler(files, values)

    chosen = button.click(None, outputs=sent, js=f"() => longspan.upload('{manner}')")
    act(chosen.then, uploaded, [sent, *inputs], outputs)


def read_uploads(sent: str) -> list[Upload] | None:
    """Read the browser's list of (name, path). None if it was cancelled, or names any file but Gradio's copies."""
    if not sent:
        return None
    files = [Upload(PurePosixPath(name), Path(path).resolve()) for name, path in json.loads(sent)]
    return files if all(file.path.is_relative_to(Path(get_upload_folder()).resolve()) for file in files) else None


def follow(
    name: str, view: Handler, inputs: Collection[Component], outputs: Collection[Component], seconds: float = 1
) -> Any:
    """Show what `view` returns, every `seconds` while this tab is open and whenever an input changes.

    Returns the Gradio event. `view` must never set a value that the user can edit, because its answer may be older than
    their typing.
    """
    script = f"longspan.poll('{name}', {seconds}, element, () => trigger('click'))"
    shown = gr.HTML("", html_template="", js_on_load=script, elem_classes="unseen")  # a digest of the last answer

    def if_changed(values: Updates) -> Updates:
        updates = view(values)
        digest = hashlib.sha256(ascii(list(updates.values())).encode()).hexdigest()
        return gr.skip() if digest == values[shown] else updates | {shown: digest}

    trigger = partial(gr.on, [shown.click, *(each.change for each in inputs)])
    return _connect(trigger, "show", if_changed, [*inputs, shown], [*outputs, shown], name)


def hidden(name: str | None = None, value: str = "") -> gr.Textbox:
    """An invisible field that holds a value for the server. With a `name`, the value survives a reload."""
    return gr.Textbox(value, visible="hidden", container=False, show_label=False, elem_id=name)


def clear_on_input(box: gr.HTML, fields: Collection[Component]) -> None:
    """Clear the message in `box` when the user edits one of `fields`, since it was about their old values.

    An error stays, marked as outdated, so that the user can go on reading it while they mend the form. This uses
    the browser's input event, because Gradio's misses deleting and pasting.
    """
    selector = ", ".join(f"#{field.elem_id}" for field in fields)
    box.js_on_load = f"addEventListener('input', event => event.target.closest('{selector}') && trigger('click'))"
    chosen = [field.input for field in fields if isinstance(field, gr.Dropdown)]
    gr.on([box.click, *chosen], None, box, box, js="message => longspan.outdated(message)")


def remember(page: gr.Blocks, regularly: Any) -> Any:
    """Keep the value of every field that has an id through a reload, separately for each browser tab.

    Returns the event that restores the values. A field in a section that was never opened does not report its changes,
    so all values are also saved each time the event `regularly` fires.
    """
    kinds = (gr.Textbox, gr.Checkbox, gr.Dropdown, gr.Radio)
    fields = [x for x in page.blocks.values() if isinstance(x, kinds) and x.elem_id]
    names = json.dumps([field.elem_id for field in fields])
    save = f"(...values) => longspan.save({names}, values)"
    gr.on([field.change for field in fields], None, fields, js=save)
    regularly.then(None, fields, js=save)
    return page.load(None, fields, fields, js=f"(...values) => longspan.restore({names}, values)")


def _connect(
    connect: Callable[..., Any],
    manner: str,
    handler: Handler,
    inputs: Collection[Component],
    outputs: Collection[Component],
    name: str | None = None,
) -> Any:
    inputs, outputs = list(inputs), list(outputs)

    def serve(*values: Any) -> Any:
        return handler(dict(zip(inputs, values, strict=True))) or gr.skip()

    # Skip preprocessing, in which Gradio would refuse a choice that it has not offered in this session.
    route = gr.on([], serve, inputs, outputs, api_name=name or handler.__name__.strip("_"), preprocess=False)
    script = f"(...data) => longspan.{manner}('{route['api_name']}', data.slice(0, {len(inputs)}))"
    return connect(None, inputs, outputs, js=script)
