"""`Listener`, through which the terminal and the logs follow a run, and `EventLog`, which writes --events_file."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.notices import notify

Record = dict[str, float | None]


class Listener:
    def progress(self, steps: float, tokens: float) -> None:
        """Called as training advances. `tokens` counts the tokens trained on since this process began.

        `steps` includes a fraction: 2.5 is halfway through the third step.
        """

    def validating(self, share: float) -> None:
        """Called as validation advances. `share` goes from 0 to 1."""

    def logged(self, record: Record) -> None:
        """Called with each line of logging.jsonl."""

    def sampled(self, step: int, replies: Sequence[dict[str, Any]]) -> None:
        """Called with the replies that were sampled for a step, each with its `completion` and any `reward`."""

    def saved(self, checkpoint: Path) -> None:
        """Called once a checkpoint is complete and on disk."""


_PROGRESS_INTERVAL, _SAMPLE_INTERVAL = 2, 60  # seconds
_SAMPLED, _QUOTED = 4, 600  # a `sampled` event has this many replies, and this many characters of each text


class EventLog(Listener):
    """Appends events to --events_file as JSON lines. Without a file name, as on most ranks, it does nothing."""

    def __init__(self, name: str | None) -> None:
        self._path = user_path(name) if name else None
        self._last_progress = self._last_sample = -math.inf
        self._sample: dict[str, Any] = {}  # the newest sampled replies, until they are written

    def write(self, event: str, **values: Any) -> None:
        """Append one event. A failed write only gives a note, because training matters more than its event log."""
        try:
            self._append(event, values)
        except OSError as error:
            notify(f"Could not write to --events_file: {first_line(error)}. Training goes on.")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Wrap a whole run: write the "started" event, and "stopped" or "failed" if the run does not finish."""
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

    def planned(self, folder: Path, step: int, total_steps: int, run_id: str | None = None) -> None:
        """`run_id` is that of the run which this one continues in `folder`. A new run gets its id in `claimed`."""
        self.write("planned", output_dir=str(folder), step=step, total_steps=total_steps, run_id=run_id)

    def claimed(self, run_id: str) -> None:
        self.write("claimed", run_id=run_id)

    def progress(self, steps: float, tokens: float) -> None:
        if time.monotonic() - self._last_progress >= _PROGRESS_INTERVAL:
            self._last_progress = time.monotonic()
            self.write("progress", step=round(steps, 2))

    def logged(self, record: Record) -> None:
        self.write("logged", step=record["global_step"], values=record)

    def notified(self, text: str) -> None:
        self.write("notice", text=text)

    def sampled(self, step: int, replies: Sequence[dict[str, Any]]) -> None:
        shown = [{key: _shortened(value) for key, value in reply.items()} for reply in replies[:_SAMPLED]]
        self._sample = {"of_step": step, "replies": shown}
        if time.monotonic() - self._last_sample >= _SAMPLE_INTERVAL:
            self._write_sample()

    def saved(self, checkpoint: Path) -> None:
        self._write_sample()
        self.write("saved", checkpoint=str(checkpoint))

    def _write_sample(self) -> None:
        if self._sample:
            self.write("sampled", **self._sample)
            self._last_sample, self._sample = time.monotonic(), {}

    def _append(self, event: str, values: dict[str, Any]) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps({"event": event, "time": round(time.time(), 3), **values}) + "\n")


def _shortened(value: Any) -> Any:
    is_long = isinstance(value, str) and len(value) > _QUOTED
    return f"{value[: _QUOTED // 2]} … {value[-_QUOTED // 2 :]}" if is_long else value
