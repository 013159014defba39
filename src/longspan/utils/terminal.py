"""A command's terminal output. All is printed as rich's `Text`, so a user's data is never read as markup."""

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
        """Print a table, with the first column aligned left and the others, which hold figures, aligned right."""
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
    """A progress bar, or occasional plain lines where the output is not a terminal.

    The bar appears at the first report, and disappears when the ExitStack `shown` is closed.
    """

    def __init__(self, console: Console, title: str, total: float, shown: ExitStack, interval: float = 10) -> None:
        """`interval` is the least number of seconds between plain lines, where no bar can be drawn."""
        self._console, self._title, self._total, self._shown = console, printable(title), total, shown
        self._interval = interval
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=not console.stderr,  # if the bar is on stderr, stdout holds results: leave it alone
        )
        self._task = self._bar.add_task(self._title, total=total)
        self._printed = time.monotonic()

    def report(self, done: float, remark: str = "") -> None:
        """Show "title (40% done)", or "title (remark)" if there is a remark. Remove the bar when `done` is `total`.

        A title should name an activity, such as "measuring the loss", so that the line is not mistaken for a result.
        """
        if done >= self._total:
            self._shown.close()
            return
        status = f"{self._title} ({remark or f'{100 * done // self._total:.0f}% done'})"
        if self._console.is_interactive and (seconds := self._bar.tasks[0].time_remaining):
            status += f"  {timedelta(seconds=seconds)} left"
        self.show(status, done)

    def show(self, status: str, done: float | None = None) -> None:
        """Show `status` as it is, without the title or a percentage."""
        self._bar.update(self._task, description=status, completed=done)
        if self._console.is_interactive and not self._console.quiet:
            if not self._bar.live.is_started:
                self._shown.enter_context(self._bar)
        elif time.monotonic() - self._printed > self._interval:
            self.print(status)

    def print(self, line: str) -> None:
        """Print a line above the bar. This shows that work goes on, so it postpones the next plain progress line."""
        self._console.out(printable(line), highlight=False)
        self._printed = time.monotonic()


@contextmanager
def progress_bar(console: Console, title: str, total: float = 1, interval: float = 10) -> Iterator[Bar]:
    with ExitStack() as shown:
        yield Bar(console, title, total, shown, interval)
