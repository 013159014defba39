"""The process that holds the chat's model and its KV cache. It ends when the server closes the connection.

For each question from the server, it sends "progress" and "text" messages, and finally "reply" or "error". The server
answers each "progress" and "text" with True to continue or False to cancel.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import longspan
from longspan.utils.errors import Failed, Refused


class _Cancelled(Exception):
    pass


def serve(server: Connection) -> None:
    def tell(kind: str, value: Any) -> None:
        server.send((kind, value))
        if not server.recv():
            raise _Cancelled

    with longspan.load(**server.recv()) as model:
        server.send(("loaded", model.name))
        while True:
            try:
                reply = model.ask(
                    **server.recv(),
                    on_text=lambda text: tell("text", text),
                    on_progress=lambda done, total: tell("progress", (done, total)),
                )
                server.send(("reply", reply._asdict()))
            except _Cancelled:
                server.send(("reply", None))
            except (Refused, Failed) as error:
                server.send(("error", str(error)))


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        try:
            serve(connection)
        except (Refused, Failed) as error:
            connection.send(("error", str(error)))
