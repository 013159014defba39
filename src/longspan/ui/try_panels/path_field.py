"""A field for a file or a folder, which is on the server or is uploaded."""

from pathlib import Path

import gradio as gr

from longspan.ui.form import text_field
from longspan.ui.jobs.uploads import Upload, Uploads
from longspan.ui.language import say
from longspan.ui.live import Updates, clear_on_input, on_upload
from longspan.ui.markup import explained_in, notice


def path_field(uploads: Uploads, name: str, label: str, info: str, upload: str = "Upload a document") -> gr.Textbox:
    """Files that are uploaded together become one folder."""
    path = text_field(name, label, info=info, placeholder="A path on the server, or upload a file")
    button, message = gr.Button(upload, size="sm"), gr.HTML()

    @explained_in(message)
    def keep_document(files: list[Upload], _: Updates) -> Updates:
        kept = uploads.keep(files)
        return {path: kept, message: notice("good", say("Uploaded {name}.", name=Path(kept).name))}

    on_upload(button, "files", keep_document, [], [path, message])
    clear_on_input(message, [path])
    return path
