"""The runs that the page has started. All that is known of one is in its folder, so a new server knows as much.

run.json       the options, the working directory, and the latest process with the place where its log begins
events.jsonl   the --events_file of that process
log.txt        all that the run has printed
lock           held by its process. The system lets go however that ends, so a dead run cannot pass for a live one
stop           it has been asked to stop
status         its exit status, unless it was killed
"""

import fcntl
import json
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from longspan.runs.names import checkpoints_in
from longspan.ui.jobs.commands import KILLED, last_error, read_so_far, spawn
from longspan.ui.jobs.folders import new_folder
from longspan.ui.jobs.old_logs import events_in
from longspan.ui.jobs.progress import Event, latest, output_of, read_json_lines
from longspan.ui.values import command_line, training_words
from longspan.utils.errors import Refused
from longspan.utils.files import write_result
from longspan.utils.text import printable

State = Literal["running", "stopping", "stopped", "finished", "failed"]

_EVENTS = "events.jsonl"
# Looking at a run's lock takes it for a moment, which another thread must not mistake for a process.
_turn = threading.RLock()


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def options(self) -> dict[str, Any]:
        return self._record()["options"]

    @property
    def name(self) -> str:
        """Its run_name, or else what it trains."""
        options = self.options
        sources = (options.get(name) for name in ("model", "adapters", "resume_from_checkpoint"))
        return options.get("run_name") or Path(next(filter(None, sources), "")).name

    @property
    def started(self) -> str:
        return self._record()["started"]

    @property
    def title(self) -> str:
        return f"{self.started}  {self.name}"

    def state(self) -> State:
        with _turn:
            was_asked = (self.folder / "stop").exists()
            if self.is_alive():
                return "stopping" if was_asked else "running"
            status = self._status()
        if status == "130" or (was_asked and not status):  # before training begins, a signal simply kills it
            return "stopped"
        return "finished" if status == "0" else "failed"

    def is_alive(self) -> bool:
        with _turn, (self.folder / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    def never_began(self) -> bool:
        """Whether it ended during its own checks, before which it writes nothing to its output folder."""
        return (self.folder / _EVENTS).exists() and not self.is_alive() and not self.output()

    def error(self) -> str:
        """Why it has failed."""
        if message := latest(self.events(), "message"):
            return f"longspan: {printable(message)}"
        said = last_error(read_so_far(self.folder / "log.txt", self._record()["log_start"]))
        return said if self._status() or said.startswith("longspan: ") else f"{KILLED}\n\n{said}".strip()

    def log(self) -> str:
        return read_so_far(self.folder / "log.txt")

    def events(self) -> list[Event]:
        path = self.folder / _EVENTS
        return read_json_lines(path) if path.exists() else events_in(self.log())

    def output(self) -> Path | None:
        """None until it has checked its model, its data and this folder."""
        files = [path.stat() for path in (self.folder / _EVENTS, self.folder / "log.txt") if path.exists()]
        return _output(self, tuple((file.st_size, file.st_mtime_ns) for file in files))

    def checkpoints(self) -> list[Path]:
        output = self.output()
        return checkpoints_in(output) if output else []

    def stop(self, at_once: bool = False) -> None:
        """`sft` saves after its first signal and gives up at its second, so asking twice sends only one."""
        with _turn:
            if self.state() == ("stopping" if at_once else "running"):
                (self.folder / "stop").touch()
                with suppress(ProcessLookupError):
                    os.kill(self._record()["pid"], signal.SIGTERM)

    def resume(self, checkpoint: Path | None = None) -> None:
        """A `checkpoint` that is damaged fails the run. Without one it takes the newest whole one, or starts afresh."""
        if not (checkpoints := self.checkpoints()):
            raise Refused("This run has no checkpoint to resume from. Start it again from the Train tab.")
        place = {"output_dir": str(checkpoints[0].parent), "add_version": False}
        self.launch(self._record(), self.options | place | {"resume_from_checkpoint": str(checkpoint or "auto")})

    def start_over(self) -> "Run":
        """A new run in a new folder, so that what this one wrote stays as it is."""
        options = {name: value for name, value in self.options.items() if name != "add_version"}
        if options.get("resume_from_checkpoint") == "auto":
            del options["resume_from_checkpoint"]
        return Runs(self.folder.parent).start(options, self._record()["directory"])

    def launch(self, record: dict[str, Any], options: dict[str, Any]) -> None:
        words = training_words(options)
        with _turn, (self.folder / "lock").open("a") as lock, (self.folder / "log.txt").open("ab", 0) as log:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refused("This run is still going.") from None
            for name in ("stop", "status"):
                (self.folder / name).unlink(missing_ok=True)
            self._restart_events()
            # On one line, or a line of a system prompt could pass for the run's own.
            log.write(f"$ {command_line(words)}".replace("\n", "\\n").encode(errors="replace") + b"\n")
            record = record | {"log_start": log.tell()}
            # Its own session, and a file rather than a pipe: nothing that befalls the server or the tab reaches it.
            process = spawn(
                "longspan.ui.jobs.recorded",
                [str(self.folder / "status"), *words, f"--events_file={(self.folder / _EVENTS).absolute()}"],
                cwd=record["directory"],
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            threading.Thread(target=process.wait, daemon=True).start()
            write_result(str(self.folder / "run.json"), [json.dumps(record | {"pid": process.pid}, indent=2)])

    def _restart_events(self) -> None:
        """A new process may fail before it names its folder, so where the last one stood is kept."""
        events = self.events()
        place = {key: latest(events, key) for key in ("output_dir", "step", "total_steps")}
        kept = [{"event": "planned", **place}] if place["output_dir"] else []
        write_result(str(self.folder / _EVENTS), [json.dumps(event) + "\n" for event in kept])

    def _record(self) -> dict[str, Any]:
        return json.loads((self.folder / "run.json").read_text())

    def _status(self) -> str:
        path = self.folder / "status"
        return path.read_text() if path.exists() else ""


@lru_cache(1024)  # the page asks about every run every few seconds
def _output(run: Run, _version: object) -> Path | None:
    return output_of(run.events())


@dataclass(frozen=True)
class Runs:
    folder: Path

    def all(self) -> list[Run]:
        """Newest first. A power cut can leave an empty record, which must not hide the others."""
        records = sorted(self.folder.glob("*/run.json"), reverse=True)
        return [Run(record.parent) for record in records if record.stat().st_size]

    def listed(self) -> list[Run]:
        return [run for run in self.all() if not run.never_began()]

    def named(self, name: str | None) -> Run | None:
        return next((run for run in self.all() if run.folder.name == name), None)

    def start(self, options: dict[str, Any], directory: str | None = None) -> Run:
        with _turn:
            if any(run.options == options and run.is_alive() for run in self.all()):
                raise Refused("A run with these very settings is going. See the Runs tab.")
            run = Run(new_folder(self.folder))
            started = time.strftime("%Y-%m-%d %H:%M:%S")
            run.launch({"options": options, "directory": directory or str(Path.cwd()), "started": started}, options)
        return run

    def start_once(self, options: dict[str, Any]) -> Run:
        """A second click gives the run that the first is starting."""
        with _turn:
            starting = (run for run in self.all() if run.state() == "running" and not run.output())
            return next((run for run in starting if run.options == options), None) or self.start(options)
