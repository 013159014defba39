"""What `infer` and `eval` share while they run: a terminal on stderr, a progress bar, and a word on running out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longspan.devices import is_out_of_memory, unfragmented
from longspan.errors import Failed
from longspan.infer.trained import Trained
from longspan.terminal import Terminal


@contextmanager
def session(trained: Trained) -> Iterator[None]:
    options, device = trained.blueprint.options, trained.blueprint.placement.device
    torch.manual_seed(options.seed)
    try:
        with unfragmented(device):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if options.engine == "stock":
            raise Failed(
                f"The stock engine ran out of memory on {device}. Give it shorter rows, or do without it."
            ) from error
        remedies = "a lower --device_memory, a lower --tile_size, --offload_weights true, --quant_bits 4"
        raise Failed(f"Out of memory on {device}. Try in turn: {remedies}.") from error


@contextmanager
def progress_bar(terminal: Terminal, title: str, total: int) -> Iterator[Callable[[int], None]]:
    """It goes when `total` is reached. Where there is no terminal to draw on, a line for each tenth of a long job."""
    console, tenths = terminal.console, 0
    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def report(done: int) -> None:
        nonlocal tenths
        bar.update(task, completed=done)
        if done >= total:
            shown.close()
        elif not console.is_interactive and 10 * done // total > tenths and (bar.tasks[0].elapsed or 0) > 5:
            tenths = 10 * done // total
            terminal.say(f"{title}: {done / total:.0%}")

    with ExitStack() as shown:
        if console.is_interactive and not console.quiet:
            shown.enter_context(bar)
        yield report
