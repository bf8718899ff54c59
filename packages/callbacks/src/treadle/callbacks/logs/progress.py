import logging
import math
import random
import shutil
import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from treadle.callbacks.checks import check_positive
from treadle.trainloop import Callback, Run, StepResult

if TYPE_CHECKING:
    import rich.progress

_REDRAW_S = 0.2
_RATE_OVER_S = 120.0


class Progress(Callback, stored_as="progress"):
    """Shows the step, the loss, the speed and the time left, on rank 0's stderr.

    A terminal gets a progress bar, and a log file gets plain lines. The loss is the mean since it was last shown.
    A resumed run begins with a line that names its step.

    Each validation gets one line, with as many scores as fit in `COLUMNS`, or else in the terminal's width, or else in
    80 characters. The scores come in the step function's order, from each validation set in turn. The line ends in
    `...` if there are more.

    Args:
        every_s: The seconds between plain lines. The first and the last step always get one.
    """

    draws_random = False
    makes_requests = False
    in_replay = False

    def __init__(self, *, every_s: float = 30.0) -> None:
        self._every_s = check_positive("every_s", every_s)
        self._bar: rich.progress.Progress | None = None
        self._history: deque[tuple[float, int]] = deque()  # The time and step of each recent display.
        self._loss_sum, self._loss_count = 0.0, 0
        self._show_at, self._shown_step = 0.0, 0

    def on_restore(self, run: Run) -> None:
        self._history.clear()
        self._loss_sum, self._loss_count = 0.0, 0
        self._show_at, self._shown_step = 0.0, run.step

    def on_fit_start(self, run: Run) -> None:
        self.on_restore(run)
        if run.is_main and sys.stderr.isatty():
            self._bar = _start_bar(run)
        # The trainer logs this too, but a script shows that message only if it has turned logging on.
        if run.is_main and run.resumed and not logging.getLogger("treadle.trainloop").isEnabledFor(logging.INFO):
            self._print(f"Resumed from {_position(run)}.")

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.is_main:
            if not run.skipped:
                self._loss_sum, self._loss_count = self._loss_sum + run.loss, self._loss_count + 1
            if time.monotonic() >= self._show_at or run.step == run.steps:
                self._show(run)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if run.is_main and run.fitting:
            width = shutil.get_terminal_size().columns if self._bar is None else self._bar.console.width
            self._print(_fitted(_position(run), _scores(run, metrics), width))

    def on_fit_end(self, run: Run) -> None:
        if run.is_main and run.step != self._shown_step:
            self._show(run)

    def teardown(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show(self, run: Run) -> None:
        now = time.monotonic()
        loss = self._loss_sum / self._loss_count if self._loss_count else math.nan
        loss_text = f"loss {loss:.4g}"
        if self._bar is None and self._loss_count > 1:  # Lines are far apart, so this may be well above the last loss.
            loss_text = f"mean {loss_text} since step {self._shown_step}"
        self._loss_sum, self._loss_count, self._shown_step = 0.0, 0, run.step
        self._show_at = now + (self._every_s if self._bar is None else _REDRAW_S)
        status = "  ".join([loss_text, *self._rate_and_time_left(run, now)])
        if self._bar is None:
            self._print(f"{_position(run)}  {status}")
        else:
            self._bar.update(self._bar.task_ids[0], completed=run.step, description=_position(run), status=status)
            self._bar.refresh()

    def _rate_and_time_left(self, run: Run, now: float) -> list[str]:
        """Describe the speed over the last two minutes. The first step, which pays for starting up, is left out."""
        self._history.append((now, run.step))
        while len(self._history) > 2 and self._history[1][0] < now - _RATE_OVER_S:
            self._history.popleft()
        then, step = self._history[0]
        if step == run.step or then == now:
            return []
        rate = (run.step - step) / (now - then)
        texts = [f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step"]
        if run.steps is not None:
            texts.append(f"{timedelta(seconds=round(max(run.steps - run.step, 0) / rate))} left")
        return texts

    def _print(self, line: str) -> None:
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.console.out(line, highlight=False)


def _position(run: Run) -> str:
    return f"step {run.step}" + ("" if run.steps is None else f"/{run.steps}")


def _scores(run: Run, metrics: Mapping[str, float]) -> list[str]:
    """Describe each score, as in "val/loss 0.5 (ema 0.4)". The sets take turns, so the first of each comes early."""
    slashes = 2 if run.validation_sets else 1  # Bins, such as val/loss/0-0.1, are too many for a line.
    unused = {name: value for name, value in metrics.items() if name.count("/") <= slashes}
    by_set: dict[str, list[str]] = {}
    while unused:
        name = next(iter(unused))
        text = f"{name} {unused.pop(name):.4g}"
        for variant in run.weight_variants:
            if (twin := name.replace("/", f"_{variant}/", 1)) in unused:
                text += f" ({variant} {unused.pop(twin):.4g})"
        by_set.setdefault(name.rpartition("/")[0], []).append(text)
    return [text for text in chain(*zip_longest(*by_set.values())) if text]


def _fitted(start: str, scores: list[str], width: int) -> str:
    """Return a line with the scores that fit `width`, but at least one, and a mark if others are left out."""
    line = "  ".join([start, *scores])
    count = len(scores)
    while len(line) > width and count > 1:
        count -= 1
        line = "  ".join([start, *scores[:count]]) + " ..."
    return line


def _start_bar(run: Run) -> "rich.progress.Progress | None":
    # Only a terminal needs rich. Importing it draws from Python's generator, which belongs to the run.
    state = random.getstate()
    from rich import console, progress

    random.setstate(state)
    terminal = console.Console(stderr=True)
    if terminal.is_dumb_terminal:
        return None
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=terminal,
        auto_refresh=False,  # That takes a thread, which is not safe when loader workers are forked.
        redirect_stdout=sys.stdout.isatty(),  # What is printed to a piped stdout must stay there.
    )
    bar.add_task(_position(run), total=run.steps, completed=run.step, status="")
    bar.start()
    return bar
