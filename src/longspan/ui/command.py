"""`longspan web-ui`: check the flags and take the port, before Gradio's slow import."""

import os
import socket
from importlib.util import find_spec
from typing import Any

from longspan.addresses import is_loopback
from longspan.errors import Refused, first_line, paths_checked
from longspan.files import user_path
from longspan.options.commands import WebUiOptions
from longspan.options.resolve import check_command_values
from longspan.text import some


def web_ui(**given: Any) -> None:
    """Serve the page until Ctrl-C or SIGTERM. Runs go on after that."""
    if foreign := sorted(given.keys() - WebUiOptions.model_fields.keys()):
        raise Refused(f"web-ui does not take {some([f'--{name}' for name in foreign])}. Set that on the page.")
    options, _, _ = check_command_values(given, WebUiOptions)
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
        from longspan.ui.server import serve

        serve(listener, home, options.login)


def _listen(name: str, port: int) -> socket.socket:
    try:
        return socket.create_server((name, port), family=socket.AF_INET6 if ":" in name else socket.AF_INET)
    except OSError as error:
        raise Refused(
            f"Cannot listen on {name}, port {port}: {first_line(error)}. Give another --server_port or --server_name."
        ) from error
