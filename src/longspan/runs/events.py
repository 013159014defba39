"""How the terminal and the log files follow a run."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.notices import notify

Record = dict[str, float | None]


class Listener:
    def progress(self, steps: float, tokens: float) -> None:
        """Steps finished, with the fraction of the present one, and the tokens trained on since this process began."""

    def validating(self, share: float) -> None:
        """Validation has come this far."""

    def logged(self, record: Record) -> None:
        """A line of logging.jsonl."""

    def saved(self, checkpoint: Path) -> None:
        """The checkpoint is whole and on disk."""


_PROGRESS_INTERVAL = 2  # seconds


class EventLog(Listener):
    """Without a file it does nothing, as on every rank but the first."""

    def __init__(self, name: str | None) -> None:
        self._path = user_path(name) if name else None
        self._last_progress = -math.inf

    def write(self, event: str, **values: Any) -> None:
        """A run is worth more than the news of it, so a file that fails ends nothing."""
        try:
            self._append(event, values)
        except OSError as error:
            notify(f"Could not write to --events_file: {first_line(error)}. Training goes on.")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a whole run: the first event, and the last if it does not finish."""
        try:
            self._append("started", {})
        except OSError as error:
            raise Refused(f"Cannot write to {self._path}: {error.strerror}. Name another --events_file.") from error
        try:
            yield
        except KeyboardInterrupt:
            self.write("stopped")
            raise
        except Exception as error:
            self.write("failed", message=str(error) if isinstance(error, Refused | Failed) else repr(error))
            raise

    def planned(self, folder: Path, step: int, total_steps: int) -> None:
        self.write("planned", output_dir=str(folder), step=step, total_steps=total_steps)

    def progress(self, steps: float, tokens: float) -> None:
        if time.monotonic() - self._last_progress >= _PROGRESS_INTERVAL:
            self._last_progress = time.monotonic()
            self.write("progress", step=round(steps, 2))

    def logged(self, record: Record) -> None:
        self.write("logged", step=record["global_step"], values=record)

    def notified(self, text: str) -> None:
        self.write("notice", text=text)

    def saved(self, checkpoint: Path) -> None:
        self.write("saved", checkpoint=str(checkpoint))

    def _append(self, event: str, values: dict[str, Any]) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps({"event": event, "time": round(time.time(), 3), **values}) + "\n")
