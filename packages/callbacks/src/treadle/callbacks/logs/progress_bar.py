import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINE_EVERY_S = 30.0


@contextmanager
def progress_bar(label: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Show the progress of work outside a training run, on stderr. Use it in a `with` statement.

    A terminal gets a progress bar, and a log file gets a line every 30 seconds.

    Args:
        label: The text in front of the bar.
        total: How many items there are.
        show: False shows nothing, as you may want on ranks other than 0.

    Yields:
        A function `advance(count)`. Call it with the number of items done since the last call.
    """
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (show and console.is_terminal)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden)
    task, done, last_line = bar.add_task(label, total=total), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        bar.advance(task, count)
        if show and hidden and time.monotonic() - last_line >= _LINE_EVERY_S:
            console.out(f"{label}: {done}/{total}")
            last_line = time.monotonic()

    bar.start()
    try:
        yield advance
    finally:
        if not hidden:  # Even a disabled bar prints an empty line when it stops.
            bar.stop()
