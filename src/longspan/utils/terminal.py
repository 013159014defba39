"""What a command says. Everything is printed as `Text`, so nothing in a user's data is read as markup."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text
from transformers.utils import logging

from longspan.utils.notices import sent_to
from longspan.utils.text import printable


class Terminal:
    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self.console = Console(highlight=False, quiet=quiet, stderr=stderr)

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def note(self, text: str) -> None:
        self.say(f"note: {text}", "yellow")

    def table(self, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """The first column is text, and the others are figures."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for index, head in enumerate(heads):
            table.add_column(Text(printable(head)), justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self.console.print(table)

    @contextmanager
    def showing_notices(self, also: Callable[[str], None] = lambda _: None) -> Iterator[None]:
        """Print each notice and each library's warning once. A quiet terminal hides transformers' log too."""
        level = logging.get_verbosity()

        def show(text: str) -> None:
            self.note(text)
            also(text)

        logging.set_verbosity(logging.ERROR if self.console.quiet else level)
        try:
            with sent_to(show) as once, warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: once(str(message))
                yield
        finally:
            logging.set_verbosity(level)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' own bars."""
    shown = logging.is_progress_bar_enabled()
    if shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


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
