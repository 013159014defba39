"""`longspan web-ui`: check the flags and bind the port first, so that errors come before Gradio's slow import."""

import os
import re
import secrets
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from longspan.options.commands import WebUiOptions
from longspan.options.resolve import check_command_values
from longspan.utils.addresses import is_loopback
from longspan.utils.errors import Refused, first_line, paths_checked
from longspan.utils.files import user_path
from longspan.utils.text import some


def web_ui(**given: Any) -> None:
    """Serve the page until Ctrl-C or SIGTERM. Training runs continue after the server ends."""
    if foreign := sorted(given.keys() - WebUiOptions.model_fields.keys()):
        raise Refused(f"web-ui does not take {some([f'--{name}' for name in foreign])}. Set that on the page.")
    options, _ = check_command_values(given, WebUiOptions)
    if options.login is not None and not all(options.login.partition(":")):
        raise Refused("--login needs a user and a password. Write it as USER:PASSWORD.")
    if not options.login and not is_loopback(options.server_name):
        raise Refused(
            f"On {options.server_name}, anyone who reaches this machine could run code as you. Add --login "
            "USER:PASSWORD, or leave out --server_name and forward the port with `ssh -L`."
        )
    if os.name != "posix":
        raise Refused("The web page needs Linux or macOS. On Windows, run it in WSL.")
    if not find_spec("gradio"):
        raise Refused("The web page needs Gradio. Install it with `pip install 'longspan[ui]'`.")

    with _listen(options.server_name, options.server_port) as listener:
        home = user_path(options.ui_dir).absolute()
        with paths_checked():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            token = None if options.login else _token(home / "token")
        from longspan.ui.server import serve

        serve(listener, home, options.login, token)


def _token(path: Path) -> str:
    """Read the access token from `path`, or create one.

    The token is kept so that an open page still works after a restart. It is replaced if other users could have read
    it.
    """
    with suppress(OSError, ValueError):
        status, token = path.lstat(), path.read_text()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077 and re.fullmatch("[0-9a-f]{48}", token):
            return token
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(token := secrets.token_hex(24))
    return token


def _listen(name: str, port: int) -> socket.socket:
    try:
        return socket.create_server((name, port), family=socket.AF_INET6 if ":" in name else socket.AF_INET)
    except OSError as error:
        raise Refused(
            f"Cannot listen on {name}, port {port}: {first_line(error)}. Give another --server_port or --server_name."
        ) from error
