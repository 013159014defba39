"""A field for a document, which is on the server or is uploaded."""

from pathlib import Path

import gradio as gr

from longspan.ui.jobs.folders import keep_upload
from longspan.ui.language import say
from longspan.ui.live import Updates, act, clear_on_input
from longspan.ui.markup import explained_in, notice


def document_field(home: Path, name: str, label: str, info: str) -> gr.Textbox:
    hint = "A path on the server, or upload a file"
    path = gr.Textbox(label=label, info=info, placeholder=hint, max_lines=1, interactive=True, elem_id=name)
    button, message = gr.UploadButton("Upload a document", size="sm"), gr.HTML()

    @explained_in(message)
    def keep_document(inputs: Updates) -> Updates:
        kept = keep_upload(home, inputs[button]["path"])
        return {path: kept, message: notice("good", say("Uploaded {name}.", name=Path(kept).name))}

    act(button.upload, keep_document, [button], [path, message])
    clear_on_input(message, [path])
    return path
