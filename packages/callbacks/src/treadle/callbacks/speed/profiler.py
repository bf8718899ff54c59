import os
from pathlib import Path
from typing import Any

import torch

from treadle.callbacks.checks import check_integer, log
from treadle.trainloop import Callback, Run, StepResult


class Profiler(Callback, stored_as="profiler"):
    """Records a few steps with `torch.profiler`, including the data loading between them.

    Each rank writes a trace for Perfetto, `steps_<first>-<last>_rank_<r>.json`, and a `.txt` file beside it with a
    table of the slowest operators. If the run stops or resumes among the chosen steps, the files cover the steps that
    it ran. The profiler is off during all other steps.

    Args:
        folder: The local folder for the files.
        start: The number of steps to train before recording.
        steps: The number of steps to record.
        **options: Further arguments of `torch.profiler.profile`, such as `record_shapes`, `profile_memory` or
            `with_stack`. `schedule` and `on_trace_ready` are refused.
    """

    draws_random = False
    makes_requests = False
    in_replay = False

    def __init__(self, folder: str | os.PathLike[str], *, start: int = 10, steps: int = 5, **options: Any) -> None:
        self._folder, self._options = Path(folder).expanduser(), options
        self._start = check_integer("start", start, 0)
        self._end = self._start + check_integer("steps", steps)
        if timing := options.keys() & {"schedule", "on_trace_ready"}:
            raise ValueError(f"Profiler chooses its own steps and files, so it does not take {sorted(timing)}.")
        torch.profiler.profile(**options)  # A misspelt option raises now.
        self._profile: torch.profiler.profile | None = None
        self._first = self._last = 0

    def on_fit_start(self, run: Run) -> None:
        if run.steps is not None and self._start >= run.steps:
            raise ValueError(f"Profiler starts after step {self._start}, but the run has only {run.steps} steps.")
        self._folder.mkdir(parents=True, exist_ok=True)

    def on_restore(self, run: Run) -> None:
        self.teardown(run)

    def on_step_start(self, run: Run) -> None:
        if self._profile is None and self._start <= run.step < self._end:
            self._profile = torch.profiler.profile(**self._options)
            self._first = self._last = run.step + 1
            self._profile.start()

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        self._last = run.step
        if run.step >= self._end:
            self.teardown(run)

    def teardown(self, run: Run) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        stem = self._folder / f"steps_{self._first}-{self._last}_rank_{run.rank}"
        profile.export_chrome_trace(f"{stem}.json")
        order = "self_cpu_time_total" if run.device.type == "cpu" else "self_device_time_total"
        stem.with_suffix(".txt").write_text(profile.key_averages().table(sort_by=order, row_limit=40), "utf-8")
        if run.is_main:
            log.info("Wrote the profile %s.json.", stem)
