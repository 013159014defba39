"""A bar for tokenising. Where there is no terminal to draw on, a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longspan.text import printable

_PLAIN_INTERVAL = 30  # seconds


@contextmanager
def reading_bar(name: str, quiet: bool) -> Iterator[Callable[[float | None], None]]:
    """Nothing shows until the first report, so a source that is found in the cache leaves no trace."""
    console, title, printed = Console(quiet=quiet), f"tokenising {printable(name)}", time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(title, total=1)

    def report(share: float | None) -> None:
        nonlocal printed
        doing = f"{title} (in another process)" if share is None else title
        bar.update(task, description=doing, completed=share)
        if console.is_interactive and not quiet:
            if not bar.live.is_started:
                stack.enter_context(bar)
        elif time.monotonic() - printed > _PLAIN_INTERVAL:
            console.out(doing if share is None else f"{doing}: {share:.0%}", highlight=False)
            printed = time.monotonic()

    with ExitStack() as stack:
        yield report
