"""Serves the Gradio app through `Guard`, on a socket that is already listening."""

import os
import signal
import socket
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI

from longspan.ui.guard import Guard
from longspan.ui.jobs.commands import Commands
from longspan.ui.page import SCRIPT, STYLE, THEME, build_page
from longspan.utils.stopping import handlers_kept


def serve(listener: socket.socket, home: Path, login: str | None, token: str | None) -> None:
    with tempfile.TemporaryDirectory(prefix="longspan-ui-") as scratch, closing(Commands()) as commands:
        # Gradio takes its upload folder only from this variable. By default it keeps uploads forever, readable by all.
        os.environ["GRADIO_TEMP_DIR"] = scratch
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            build_page(home, commands),
            path="",
            theme=THEME,
            css_paths=STYLE,
            head=f"<script>{SCRIPT.read_text('utf-8')}</script>",
            footer_links=[],
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
        )
        name, port = listener.getsockname()[:2]
        guard = Guard(app, login, token, f"longspan-{port}")  # cookies are shared by all ports, so name it by port
        # An open page never closes its connection, so wait only 1 second for connections at shutdown.
        config = uvicorn.Config(guard, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        address = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
        address += f"/?token={token}" if token else ""
        with handlers_kept(), suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"Open http://{address} in a browser. Ctrl-C ends this server; runs go on.", flush=True)
            uvicorn.Server(config).run([listener])
