"""What a run shows while it trains."""

import math
import time
from datetime import timedelta
from pathlib import Path

import torch
from rich.progress import BarColumn, Progress, TextColumn

from longspan.data.batches import Steps
from longspan.devices import GIB, peak_memory
from longspan.terminal import Terminal
from longspan.train.events import Listener, Record

_PLAIN_INTERVAL = 30  # seconds between progress lines where there is no terminal to draw a bar on
_BAR_INTERVAL = 0.5


class Bystander(Listener):
    """For a rank that does not print. It saves only when the job has failed, and that must be said."""

    def saved(self, checkpoint: Path) -> None:
        Terminal().say(f"saved {checkpoint}")


class Display(Listener):
    """A bar that moves with every tile, and a line for every logged step."""

    def __init__(self, terminal: Terminal, device: torch.device, steps: Steps, step: int) -> None:
        self._terminal, self._device, self._total = terminal, device, steps.total
        self._planned_tokens = steps.tokens(steps.total) - steps.tokens(step)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=terminal.console,
            transient=True,
            refresh_per_second=1 / _BAR_INTERVAL,
            disable=not terminal.console.is_interactive,
        )
        self._task = self._bar.add_task("", total=steps.total, completed=step)
        self._started = self._printed = time.monotonic()
        self._shown = -math.inf

    def __enter__(self) -> "Display":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def progress(self, steps: float, tokens: float) -> None:
        if time.monotonic() - self._shown < min(_BAR_INTERVAL, _PLAIN_INTERVAL):  # reading the peak takes host time
            return
        self._shown = time.monotonic()
        elapsed = max(self._shown - self._started, 1e-9)
        left = timedelta(seconds=round(elapsed * (self._planned_tokens - tokens) / max(tokens, 1e-3)))
        self._bar.update(self._task, completed=steps)
        self._show(
            f"{steps:.2f}/{self._total} steps  {tokens / elapsed:,.0f} tokens/s  "
            f"{peak_memory(self._device) / GIB:.2f} GiB  {left} left"
        )

    def validating(self, share: float) -> None:
        self._show(f"validating {share:.0%}")

    def logged(self, record: Record) -> None:
        self._started += record.get("eval_runtime") or 0  # the rate and the time left are of training alone
        formats = {
            "loss": "loss {:.4f}",
            "token_acc": "acc {:.3f}",
            "grad_norm": "grad_norm {:.3g}",
            "learning_rate": "lr {:.2e}",
            "tokens_per_second": "{:,.0f} tokens/s",
            "memory_allocated": "{:.2f} GiB",
            "comm_share": "comm {:.0%}",
            "eval_loss": "eval_loss {:.4f}",
            "eval_token_acc": "eval_acc {:.3f}",
        }
        values = {name: float("nan") if value is None else value for name, value in record.items()}
        parts = [form.format(values[name]) for name, form in formats.items() if name in values]
        self._print("  ".join([f"step {record['global_step']}/{self._total}", *parts]))

    def saved(self, checkpoint: Path) -> None:
        self._print(f"saved {checkpoint}")

    def _show(self, status: str) -> None:
        self._bar.update(self._task, description=status)
        if self._bar.disable and time.monotonic() - self._printed > _PLAIN_INTERVAL:
            self._print(status)

    def _print(self, line: str) -> None:
        self._terminal.say(line)
        self._printed = time.monotonic()
