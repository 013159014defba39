"""Sends a run's metrics to wandb, SwanLab and MLflow.

Each tracker's client runs in its own process (`clients.py`). So a client that raises, crashes or waits for the network
cannot stop or stall training. Nor can it install signal handlers or capture output in the training process.
"""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from contextvars import copy_context
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from longspan.options.schema import TrainOptions
from longspan.runs.card import public_arguments
from longspan.runs.events import Listener, Record
from longspan.train.logs import scalars
from longspan.utils.errors import Refused, first_line
from longspan.utils.notices import notify

TRACKERS = ("wandb", "swanlab", "mlflow")
_CLOSING_SECONDS = 120  # for a client to send what it still has


def check_trackers(options: TrainOptions) -> None:
    for name in options.report_to:
        if name in TRACKERS and not find_spec(name):
            raise Refused(
                f"--report_to {name} needs its client. Run `pip install 'longspan[{name}]'`, or leave it out."
            )


class Tracker(Listener):
    """Sends the run to one tracker. `run_id` survives resuming, so a resumed run continues the same tracker run."""

    def __init__(self, name: str, folder: Path, run_id: str, options: TrainOptions) -> None:
        self._name, self._log = name, folder / "trackers" / f"{name}.log"
        self._lines: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._process: subprocess.Popen[str] | None = None
        self._has_failed = False
        self._lines.put(
            {
                "id": hashlib.sha256(run_id.encode()).hexdigest()[:21],
                "name": options.run_name or "/".join(folder.parts[-2:] if options.add_version else [folder.name]),
                "project": options.project,
                "folder": str(self._log.parent),
                "config": public_arguments(options.model_dump(mode="json")),
            }
        )
        self._threads = [Thread(target=copy_context().run, args=[x], daemon=True) for x in (self._send, self._listen)]

    def __enter__(self) -> "Tracker":
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "longspan.train.reporting.clients", self._name],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(x).absolute()) for x in sys.path)},
                    start_new_session=True,  # Ctrl-C must not kill the client before the last step is logged
                )
        except OSError as error:
            self._fail(first_line(error))
        else:
            for thread in self._threads:
                thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._process:
            return
        self._lines.put({"ending": "finished" if not kind else "stopped" if kind is KeyboardInterrupt else "failed"})
        self._lines.put(None)
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._fail(f"it had not sent everything after {_CLOSING_SECONDS} seconds")
        finally:
            self._process.kill()
            self._process.wait()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)

    def logged(self, record: Record) -> None:
        if not self._has_failed:
            self._lines.put({"step": record["global_step"], "values": scalars(record)})

    def _send(self) -> None:
        assert self._process and self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # `_listen` says why the pipe broke
            while line := self._lines.get():
                print(json.dumps(line), file=pipe, flush=True)

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        with self._process.stdout as pipe:
            for message in map(json.loads, pipe):
                if "error" in message:
                    self._fail(message["error"])
                else:
                    notify(f"Reporting to {self._name}: {message['place']}")
        if status := self._process.wait():
            self._fail(f"its process ended with status {status}")

    def _fail(self, cause: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            notify(
                f"{self._name} failed: {cause}. The run goes on, and logging.jsonl has every metric. See {self._log}."
            )
