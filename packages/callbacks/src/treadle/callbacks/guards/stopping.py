import math
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

from treadle.callbacks.checks import check_choice, check_integer, check_positive, log
from treadle.trainloop import Callback, Run, StepResult


class EarlyStopping(Callback, stored_as="early_stopping"):
    """Ends the run when a validation metric has stopped improving. If you start the run again, it ends at once.

    A run that ends between two regular validations gets an extra one, which does not count here. So a run that you
    extend stops at the same step as a run that was longer from the start.

    Args:
        monitor: The metric, such as "val/loss", "val_ema/psnr" or "val/near/auroc". It may also be a value that a
            callback logs at each validated step. Unless it is a loss, one validation runs before step 1, so that a
            misspelt name fails at once. That validation sets no best value.
        patience: Stop after this many validations in a row without improvement. Raise it to let a stopped run go on.
        min_delta: A value must beat the best one by more than this to be an improvement. NaN is never an improvement.
        mode: Whether a lower ("min") or a higher ("max") value is better.

    Attributes:
        best: The best value so far, or None.
        best_step: The step at which `best` was measured, or None.
    """

    draws_random = False
    in_replay = False
    per_run = True

    def __init__(
        self,
        monitor: str = "val/loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        check_choice("mode", mode, ("min", "max"))
        if isinstance(min_delta, bool) or not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta is {min_delta!r}; it must be a finite number, at least 0, whatever the mode.")
        self._monitor, self._patience, self._min_delta = monitor, check_integer("patience", patience), min_delta
        self.follows_metric, self.recorded_settings = monitor, {"mode": mode}
        self._sign = 1 if mode == "min" else -1
        self.best: float | None = None
        self.best_step: int | None = None
        self._waited = 0

    def on_fit_start(self, run: Run) -> None:
        if not run.can_validate:
            raise ValueError("EarlyStopping follows validation, so it needs validation data and validate_every.")
        weights = ["val", *(f"val_{variant}" for variant in run.weight_variants)]
        losses = [f"{each}/{name}/loss" for name in run.validation_sets for each in weights]
        losses = losses or [f"{each}/loss" for each in weights]
        if self._monitor not in losses:
            if re.fullmatch(r"(val_|(train|val|val_\w+)/)?loss", self._monitor):
                raise ValueError(f"monitor is {self._monitor!r}, but validation's losses are called {losses}.")
            if run.step == 0:
                run.request_validation()
        self._stop_if_out_of_patience(run)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if not run.fitting or (value := run.value_to_follow(self._monitor, metrics)) is None:
            return
        if not math.isnan(value) and (self.best is None or self._sign * (self.best - value) > self._min_delta):
            self.best, self.best_step, self._waited = value, run.step, 0
        else:
            self._waited += 1
        self._stop_if_out_of_patience(run)

    def _stop_if_out_of_patience(self, run: Run) -> None:
        if self._waited >= self._patience:
            run.request_stop()
            if run.is_main:
                message = "Stopping early at step %d: %s has not improved on %s (step %s) in %d validations."
                log.warning(message, run.step, self._monitor, self.best, self.best_step, self._waited)

    def state_dict(self) -> dict[str, Any]:
        watched = [self._monitor, self._sign]
        return {"watched": watched, "best": self.best, "best_step": self.best_step, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if list(state["watched"]) == [self._monitor, self._sign]:
            self.best, self.best_step, self._waited = state["best"], state["best_step"], state["waited"]
        else:  # Another metric's best says nothing about this one.
            self.best, self.best_step, self._waited = None, None, 0


class TimeLimit(Callback, stored_as="time_limit"):
    """Saves a checkpoint and stops the run before a job's time is up. `fit` then raises `Preempted`.

    The clock starts when this object is made, so each restart gets the whole time again. The run stops as soon as one
    more step could pass the limit, judged by the longest step so far, with its validation and save. Leave time for
    writing the last checkpoint: in a four-hour job, use `TimeLimit(hours=3, minutes=50)`. The trainer needs a
    checkpointer.

    Args:
        hours: The hours of the limit. The three arguments are added up, so `hours=4, minutes=-10` works too.
        minutes: The minutes of the limit.
        seconds: The seconds of the limit.
    """

    draws_random = False
    in_replay = False

    def __init__(self, *, hours: float = 0.0, minutes: float = 0.0, seconds: float = 0.0) -> None:
        for name, value in {"hours": hours, "minutes": minutes, "seconds": seconds}.items():
            if isinstance(value, bool) or not value > -math.inf:  # `hours=4, minutes=-10` is fine.
                raise ValueError(f"{name} is {value!r}; it must be a number.")
        self._limit_s = check_positive("The time limit, in seconds,", 3600 * hours + 60 * minutes + seconds)
        self._created_at = time.monotonic()
        self._last_step_at: float | None = None
        self._longest_gap_s = 0.0

    def on_fit_start(self, run: Run) -> None:
        if not run.can_checkpoint:
            raise ValueError("TimeLimit would stop the run without saving it. Give the trainer a checkpointer.")
        self._last_step_at = None

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        now = time.monotonic()
        if self._last_step_at is not None:
            self._longest_gap_s = max(self._longest_gap_s, now - self._last_step_at)
        self._last_step_at = now
        if now - self._created_at + self._longest_gap_s >= self._limit_s and run.step != run.steps:
            run.request_stop(unfinished=True)
            # One rank's request holds for all, and its clock may be the only one that has run out.
            log.warning("Rank %d is near the time limit of %g s at step %d.", run.rank, self._limit_s, run.step)
