"""The training runs that the page has started. A run's whole state is in its folder, so it survives a server restart.

run.json       the options, the working directory, and the latest process's pid and start offset in log.txt
events.jsonl   the --events_file of that process
log.txt        all that the run has printed
lock           locked by the process. The system unlocks it on any exit, so a dead run never looks alive
stop           exists if the run has been asked to stop
status         the exit status; missing if the process was killed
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
from longspan.runs.owner import RUN_FILE, read_object
from longspan.ui.jobs.commands import KILLED, last_error, read_so_far, spawn
from longspan.ui.jobs.folders import new_folder
from longspan.ui.jobs.old_logs import events_in
from longspan.ui.jobs.progress import Event, latest, place_of, read_json_lines
from longspan.ui.values import command_line, training_words
from longspan.utils.errors import Refused
from longspan.utils.files import write_result
from longspan.utils.text import printable

State = Literal["running", "stopping", "stopped", "finished", "failed"]

_EVENTS = "events.jsonl"
# Testing a run's file lock holds it for a moment. This mutex stops another thread from mistaking that for a live run.
_turn = threading.RLock()


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def options(self) -> dict[str, Any]:
        return self._record()["options"]

    @property
    def name(self) -> str:
        """The run's --run_name, or else the name of the model, adapter or checkpoint that it trains."""
        options = self.options
        sources = (options.get(name) for name in ("model", "adapters", "resume_from_checkpoint"))
        return options.get("run_name") or Path(next(filter(None, sources), "")).name

    @property
    def started(self) -> str:
        return self._record()["started"]

    def state(self) -> State:
        with _turn:
            was_asked = (self.folder / "stop").exists()
            if self.is_alive():
                return "stopping" if was_asked else "running"
            status = self._status()
        if status == "130" or (was_asked and not status):  # before training begins, SIGTERM leaves no status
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
        """Whether the run ended during its start-up checks, and so wrote nothing to its output folder."""
        return (self.folder / _EVENTS).exists() and not self.is_alive() and not self.output()

    def error(self) -> str:
        """The error message of a run that has failed."""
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
        """The run's output folder, or None until the run has checked its model, its data and that folder."""
        return Path(folder) if (folder := self._place().get("output_dir")) else None

    def is_displaced(self) -> bool:
        """Whether the output folder belongs to another run, as after it was deleted and then used again."""
        if not ((output := self.output()) and (holder := read_object(output / RUN_FILE))):
            return False
        if "run_id" in (place := self._place()):
            return holder.get("id") != place["run_id"]
        # An earlier version recorded no id. A run that began afresh after this one's last line is another run.
        claimed, printed = (path.stat().st_mtime for path in (output / RUN_FILE, self.folder / "log.txt"))
        return not holder.get("branched_from") and claimed > printed

    def results(self) -> Path | None:
        """The folder with this run's log of metrics and its checkpoints, if it has one."""
        return None if self.is_displaced() else self.output()

    def checkpoints(self) -> list[Path]:
        folder = self.results()
        return checkpoints_in(folder) if folder else []

    def has_changed_data(self) -> bool:
        """Whether the last attempt to resume was refused because the training rows have changed."""
        return self.state() == "failed" and "add --allow_changed_data" in self.error()

    def stop(self, at_once: bool = False) -> None:
        """Ask the run to save and stop. With `at_once`, make a run that is already stopping quit without saving.

        `sft` saves after a first signal and quits at a second, so a repeated ordinary request sends no signal.
        """
        with _turn:
            if self.state() == ("stopping" if at_once else "running"):
                (self.folder / "stop").touch()
                with suppress(ProcessLookupError):
                    os.kill(self._record()["pid"], signal.SIGTERM)

    def resume(self, checkpoint: Path | None = None, with_changed_data: bool = False) -> None:
        """Resume from `checkpoint`. The run fails if that is damaged.

        Without `checkpoint`, the run takes the newest undamaged one, or starts from the beginning if there is none.
        """
        if not (checkpoints := self.checkpoints()):
            raise Refused("This run has no checkpoint to resume from. Start it again from the Train tab.")
        place = {"output_dir": str(checkpoints[0].parent), "add_version": False}
        place |= {"allow_changed_data": True} if with_changed_data else {}
        self.launch(self._record(), self.options | place | {"resume_from_checkpoint": str(checkpoint or "auto")})

    def start_over(self) -> "Run":
        """Start a new run with the same options in a new folder. This run's files stay as they are."""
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
            # Log the command on one line, or a line of its system prompt could be mistaken for the run's output.
            log.write(f"$ {command_line(words)}".replace("\n", "\\n").encode(errors="replace") + b"\n")
            record = record | {"log_start": log.tell()}
            # Use a new session and a log file, not a pipe, so that the run survives the end of the server.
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
        """Empty the events file for a new process, but keep the output folder, the run's id and the step count.

        The new process may fail before it reports them, and the page would then lose track of the checkpoints.
        """
        events = self.events()
        place = place_of(events) | {key: latest(events, key) for key in ("step", "total_steps")}
        kept = [{"event": "planned", **place}] if "output_dir" in place else []
        write_result(str(self.folder / _EVENTS), [json.dumps(event) + "\n" for event in kept])

    def _place(self) -> Event:
        files = [path.stat() for path in (self.folder / _EVENTS, self.folder / "log.txt") if path.exists()]
        return _place(self, tuple((file.st_size, file.st_mtime_ns) for file in files))

    def _record(self) -> dict[str, Any]:
        return json.loads((self.folder / "run.json").read_text())

    def _status(self) -> str:
        path = self.folder / "status"
        return path.read_text() if path.exists() else ""


@lru_cache(1024)  # the page asks about every run every few seconds
def _place(run: Run, _version: object) -> Event:
    return place_of(run.events())


@dataclass(frozen=True)
class Runs:
    folder: Path

    def all(self) -> list[Run]:
        """All runs, newest first. A run whose run.json is empty, as after a power cut, is skipped."""
        records = sorted(self.folder.glob("*/run.json"), reverse=True)
        return [Run(record.parent) for record in records if record.stat().st_size]

    def listed(self) -> list[Run]:
        return [run for run in self.all() if not run.never_began()]

    def named(self, name: str | None) -> Run | None:
        return next((run for run in self.all() if run.folder.name == name), None)

    def start(self, options: dict[str, Any], directory: str | None = None) -> Run:
        with _turn:
            if any(run.options == options and run.is_alive() for run in self.all()):
                raise Refused("A run with the same settings is still going. See the Runs tab.")
            run = Run(new_folder(self.folder))
            started = time.strftime("%Y-%m-%d %H:%M:%S")
            run.launch({"options": options, "directory": directory or str(Path.cwd()), "started": started}, options)
        return run

    def start_once(self, options: dict[str, Any]) -> Run:
        """Start a run, or return the run that is already starting with these options, as after a double click."""
        with _turn:
            starting = (run for run in self.all() if run.state() == "running" and not run.output())
            return next((run for run in starting if run.options == options), None) or self.start(options)
