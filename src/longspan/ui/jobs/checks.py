"""The job behind the Check button: it checks the output folder, then runs `longspan data` and `longspan plan`."""

import io
import secrets
import threading
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

from longspan.commands.api import data, plan
from longspan.options.resolve import check_values, complete
from longspan.ui.jobs.commands import Commands, Job
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.notices import collected

_KEPT = 50


class Check(NamedTuple):
    options: dict[str, Any]
    job: Job


class Checks:
    """The recent checks, each under a random name.

    Each open page remembers its check's name, and checks run in parallel.
    """

    def __init__(self, commands: Commands) -> None:
        self._commands, self._lock = commands, threading.Lock()
        self._checks: dict[str, Check] = {}

    def named(self, name: str) -> Check | None:
        return self._checks.get(name)

    def start(self, options: dict[str, Any], replacing: str = "") -> str:
        """Start a check and return its name, cancelling the check `replacing`.

        A running check of `options` is reused.
        """
        if options.get("resume_from_checkpoint") not in (None, "auto"):
            raise Refused("Check does not read checkpoints. A run that resumes is checked when you start it.")
        with collected():
            complete(check_values(options))
        with self._lock:
            for name, check in self._checks.items():
                if check.options == options and check.job.state() == "running":
                    return name
            if old := self.named(replacing):
                old.job.cancel()
            name, check = secrets.token_hex(8), Check(options, self._commands.call(run_check, options))
            self._checks = dict([*self._checks.items(), (name, check)][-_KEPT:])
        return name


def run_check(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield ("data", ...) and then ("plan", ...), each with the command's result and what it printed."""
    from longspan.train.checkpoints.folder import choose_folder

    with collected():
        checked = complete(check_values(options))
    if not checked.resume_from_checkpoint:
        with paths_checked():
            choose_folder(checked, None)
    for name, command in (("data", partial(data, samples=1)), ("plan", plan)):
        with redirect_stdout(io.StringIO()) as printed:
            result = command(**options)
        yield name, (result, printed.getvalue())
