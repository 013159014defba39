"""A progress bar. Where there is no terminal to draw on, a line now and then."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longspan.text import printable

_PLAIN_INTERVAL = 10  # seconds


class Bar:
    """It appears at the first report, and goes when `total` is reached."""

    def __init__(self, console: Console, title: str, total: float, shown: ExitStack) -> None:
        self._console, self._title, self._total, self._shown = console, printable(title), total, shown
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False)
        self._task, self._printed = self._bar.add_task(self._title, total=total), time.monotonic()

    def report(self, done: float, remark: str = "") -> None:
        doing = f"{self._title} ({remark})" if remark else self._title
        self._bar.update(self._task, description=doing, completed=done)
        if done >= self._total:
            self._shown.close()
        elif self._console.is_interactive and not self._console.quiet:
            if not self._bar.live.is_started:
                self._shown.enter_context(self._bar)
        elif time.monotonic() - self._printed > _PLAIN_INTERVAL:
            self._console.out(doing if remark else f"{doing}: {done / self._total:.0%}", highlight=False)
            self._printed = time.monotonic()


@contextmanager
def progress_bar(console: Console, title: str, total: float = 1) -> Iterator[Bar]:
    with ExitStack() as shown:
        yield Bar(console, title, total, shown)
