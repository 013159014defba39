"""Writes a run's metrics to logging.jsonl and to TensorBoard."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longspan.runs.events import Listener, Record
from longspan.runs.names import LOG


class JsonLog(Listener):
    def __init__(self, folder: Path, step: int, name: str = LOG) -> None:
        """Drop the log's lines after `step`: no checkpoint kept those steps, so the run will repeat them."""
        self._path = folder / name
        lines = self._path.read_text().splitlines(keepends=True) if step and self._path.exists() else []
        rewritten = self._path.with_suffix(".partial")
        rewritten.write_text("".join(line for line in lines if _is_up_to(line, step)))
        rewritten.replace(self._path)

    def logged(self, record: Record) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


class CompletionsLog(Listener):
    """Writes every sampled reply to completions.jsonl."""

    def __init__(self, folder: Path, step: int) -> None:
        self._log = JsonLog(folder, step, "completions.jsonl")

    def sampled(self, step: int, replies: Sequence[dict[str, Any]]) -> None:
        for reply in replies:
            self._log.logged({"global_step": step} | reply)


class TensorBoardLog(Listener):
    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "runs"), purge_step=step + 1 if step else 0)

    def logged(self, record: Record) -> None:
        for name, value in scalars(record).items():
            self._writer.add_scalar(name, value, record["global_step"])
        self._writer.flush()

    def close(self) -> None:
        # `logged` has flushed every record, so closing is optional. If the log folder has been deleted, closing would
        # make the writer's thread print a traceback.
        if Path(self._writer.get_logdir()).exists():
            with suppress(OSError):
                self._writer.close()


def scalars(record: Record) -> dict[str, float]:
    """The record's metrics under the names that charts use, such as train/loss and eval/loss."""
    group = "eval" if "eval_loss" in record else "train"
    values = {name: value for name, value in record.items() if name != "global_step" and value is not None}
    return {f"{group}/{name.removeprefix('eval_')}": value for name, value in values.items()}


def _is_up_to(line: str, step: int) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["global_step"] <= step
    except ValueError:  # the process was killed while writing this line
        return False
