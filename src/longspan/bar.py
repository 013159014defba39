"""The progress bar of every command. Where there is no terminal to draw on, a line now and then."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from longspan.text import printable


class Bar:
    """It appears at the first report, and goes when `shown` is closed."""

    def __init__(self, console: Console, title: str, total: float, shown: ExitStack, interval: float = 10) -> None:
        """`interval` is the seconds between plain lines."""
        self._console, self._title, self._total, self._shown = console, printable(title), total, shown
        self._interval = interval
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=not console.stderr,  # beside a bar on stderr, stdout holds a result
        )
        self._task = self._bar.add_task(self._title, total=total)
        self._printed = time.monotonic()

    def report(self, done: float, remark: str = "") -> None:
        """The title with the share that is done, or else with `remark`. The bar goes when `total` is reached.

        A title says what is being done, as "measuring the loss" does, so that the line is not taken for a result.
        """
        if done >= self._total:
            self._shown.close()
            return
        status = f"{self._title} ({remark or f'{100 * done // self._total:.0f}% done'})"
        if self._console.is_interactive and (seconds := self._bar.tasks[0].time_remaining):
            status += f"  {timedelta(seconds=seconds)} left"
        self.show(status, done)

    def show(self, status: str, done: float | None = None) -> None:
        """A status in the caller's own words."""
        self._bar.update(self._task, description=status, completed=done)
        if self._console.is_interactive and not self._console.quiet:
            if not self._bar.live.is_started:
                self._shown.enter_context(self._bar)
        elif time.monotonic() - self._printed > self._interval:
            self.print(status)

    def print(self, line: str) -> None:
        """Above the bar. It counts as a sign of life, and so puts off the next plain line."""
        self._console.out(printable(line), highlight=False)
        self._printed = time.monotonic()


@contextmanager
def progress_bar(console: Console, title: str, total: float = 1, interval: float = 10) -> Iterator[Bar]:
    with ExitStack() as shown:
        yield Bar(console, title, total, shown, interval)
