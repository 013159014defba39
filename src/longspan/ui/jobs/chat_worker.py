"""The process that holds the chat's model and its KV cache. It ends when the server closes the connection.

For each question from the server, it sends "pages", "progress" and "text" messages, and finally "reply" or "error".
The server answers each of the first three with True to continue or False to cancel.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import longspan
from longspan.ui.values import as_text
from longspan.utils.errors import Failed, Refused

_PAGES = 4


class _Cancelled(Exception):
    pass


def serve(server: Connection, loading: dict[str, Any]) -> None:
    def tell(kind: str, value: Any) -> None:
        server.send((kind, value))
        if not server.recv():
            raise _Cancelled

    with longspan.load(**loading) as model:
        server.send(("loaded", model.name))
        while True:
            asked = server.recv()
            try:
                if asked["file"] and not asked["history"]:
                    tell("pages", model.pages(asked["file"], _PAGES))
                reply = model.ask(
                    **asked,
                    on_text=lambda text: tell("text", text),
                    on_progress=lambda done, total: tell("progress", (done, total)),
                )
                server.send(("reply", reply._asdict()))
            except _Cancelled:
                server.send(("reply", None))
            except (Refused, Failed) as error:
                server.send(("error", str(error)))


def classify(server: Connection, loading: dict[str, Any]) -> None:
    """A classifier has no KV cache to keep, so `infer` loads it for each text."""
    server.send(("loaded", loading["adapters"]))
    while True:
        asked = server.recv()
        try:
            found = longspan.infer(**loading, prompt=asked["question"] or None, file=asked["file"])
            server.send(("reply", found | {"response": as_text(found["label"])}))
        except (Refused, Failed) as error:
            server.send(("error", str(error)))


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        try:
            options, classifies = connection.recv()
            (classify if classifies else serve)(connection, options)
        except (Refused, Failed) as error:
            connection.send(("error", str(error)))
