"""What a command says. Everything is printed as `Text`, so nothing in a user's data is read as markup."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers.utils import logging

from longspan.text import printable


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
    def showing_warnings(self) -> Iterator[None]:
        """Show each warning once, as a note. A quiet terminal hides transformers' log too."""
        seen: set[str] = set()
        level = logging.get_verbosity()

        def show(message: Warning | str, *_: object, **__: object) -> None:
            if str(message) not in seen:
                seen.add(str(message))
                self.note(str(message))

        logging.set_verbosity(logging.ERROR if self.console.quiet else level)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = show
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
