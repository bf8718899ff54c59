"""How far a run has come, on stderr."""

import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from treadle.callbacks.arguments import positive
from treadle.trainloop import Callback, Run, StepResult

if TYPE_CHECKING:
    import rich.progress

_REDRAW_S = 0.2
_RATE_OVER_S = 120.0


class Progress(Callback, stored_as="progress"):
    """Shows the step, loss, rate and time left: as a bar on a terminal, and as plain lines anywhere else.

    The loss is the mean since it was last shown. Each validation gets a line of its own.

    Args:
        every_s: Seconds between plain lines. The first and last steps always have one.
    """

    draws_random = False

    def __init__(self, *, every_s: float = 30.0) -> None:
        self._every_s = positive("every_s", every_s)
        self._bar: rich.progress.Progress | None = None
        self._marks: deque[tuple[float, int]] = deque()
        self._total, self._count = 0.0, 0
        self._next_at, self._shown_step = 0.0, 0

    def on_restore(self, run: Run) -> None:
        self._marks.clear()
        self._total, self._count = 0.0, 0
        self._next_at, self._shown_step = 0.0, run.step

    def on_fit_start(self, run: Run) -> None:
        self.on_restore(run)
        if run.is_main and sys.stderr.isatty():
            self._bar = _start_bar(run)

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.is_main:
            if not run.skipped:
                self._total, self._count = self._total + run.loss, self._count + 1
            if time.monotonic() >= self._next_at or run.step == run.steps:
                self._show(run)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if run.is_main and run.fitting:
            # Bins, such as val/loss/0-0.1, are too many for a line.
            shown = (f"{name} {value:.4g}" for name, value in metrics.items() if name.count("/") < 2)
            self._print("  ".join([_position(run), *shown]))

    def on_fit_end(self, run: Run) -> None:
        if run.is_main and run.step != self._shown_step:
            self._show(run)

    def teardown(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show(self, run: Run) -> None:
        now = time.monotonic()
        loss = self._total / self._count if self._count else math.nan
        self._total, self._count, self._shown_step = 0.0, 0, run.step
        self._next_at = now + (self._every_s if self._bar is None else _REDRAW_S)
        status = "  ".join([f"loss {loss:.4g}", *self._pace(run, now)])
        if self._bar is None:
            self._print(f"{_position(run)}  {status}")
        else:
            self._bar.update(self._bar.task_ids[0], completed=run.step, description=_position(run), status=status)
            self._bar.refresh()

    def _pace(self, run: Run, now: float) -> list[str]:
        """Over the last two minutes or so. The first step, which pays for starting up, is left out."""
        self._marks.append((now, run.step))
        while len(self._marks) > 2 and self._marks[1][0] < now - _RATE_OVER_S:
            self._marks.popleft()
        then, step = self._marks[0]
        if step == run.step or then == now:
            return []
        rate = (run.step - step) / (now - then)
        pace = [f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step"]
        if run.steps is not None:
            pace.append(f"{timedelta(seconds=round(max(run.steps - run.step, 0) / rate))} left")
        return pace

    def _print(self, line: str) -> None:
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.console.out(line, highlight=False)


def _position(run: Run) -> str:
    return f"step {run.step}" + ("" if run.steps is None else f"/{run.steps}")


def _start_bar(run: Run) -> "rich.progress.Progress | None":
    from rich import console, progress

    terminal = console.Console(stderr=True)
    if terminal.is_dumb_terminal:
        return None
    texts = [progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}")]
    # No drawing thread, as loader workers are forked. What is printed to a piped stdout must stay there.
    bar = progress.Progress(
        texts[0],
        progress.BarColumn(bar_width=None),
        texts[1],
        console=terminal,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task(_position(run), total=run.steps, completed=run.step, status="")
    bar.start()
    return bar
