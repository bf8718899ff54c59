import math
import statistics
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

from treadle.callbacks.checks import check_integer, check_positive, log
from treadle.trainloop import Callback, Run, StepResult

_MIN_HISTORY = 20
_DEVIATIONS_PER_MAD = 1.4826  # A normal distribution's standard deviation over its median absolute deviation.


class SpikeRollback(Callback, stored_as="spike_rollback"):
    """Goes back to the last good checkpoint when the loss diverges, and skips the batches that led to the spike.

    A loss is bad if it is not finite, or if it lies far above the median of the recent good losses. A step whose step
    function returns None, or whose batch has no weight, neither begins a spike nor ends one. The count of rollbacks
    is logged as `rollbacks`. That count and the skipped batches are checkpointed, so they survive a kill. The trainer
    needs a checkpointer, and a new run saves a checkpoint before its first step.

    Args:
        threshold: How many standard deviations above the median a loss must lie to be bad. The standard deviation is
            estimated from the median absolute deviation, and is at least 1% of the median.
        patience: Roll back after this many bad steps in a row. Shorter spikes are ignored.
        window: How many recent good losses to compare with. Finite losses are judged once `min(20, window)` are known.
        lookback: Also undo and skip this many steps before the first bad one, since an earlier update caused its loss.
        max_rollbacks: How many rollbacks the whole run may make. One more divergence raises `FloatingPointError`.
    """

    draws_random = False
    in_replay = False
    per_run = True

    def __init__(
        self,
        *,
        threshold: float = 10.0,
        patience: int = 5,
        window: int = 100,
        lookback: int = 1,
        max_rollbacks: int = 3,
    ) -> None:
        self._threshold, self._patience = check_positive("threshold", threshold), check_integer("patience", patience)
        self._lookback = check_integer("lookback", lookback, 0)
        self._max_rollbacks = check_integer("max_rollbacks", max_rollbacks)
        self._good_losses: deque[float] = deque(maxlen=check_integer("window", window, 3))
        self._min_history, self._bad_steps, self._step = min(window, _MIN_HISTORY), 0, 0

    def on_restore(self, run: Run) -> None:
        if self._step > run.step:  # A rollback to a checkpoint from before this callback was added.
            self._good_losses.clear()
            self._bad_steps, self._step = 0, run.step

    def on_fit_start(self, run: Run) -> None:
        if not run.can_checkpoint:
            raise ValueError("SpikeRollback needs checkpoints to go back to. Give the trainer a checkpointer.")
        if (needed := self._patience + self._lookback) > run.rollback_reach and run.is_main:
            warnings.warn(
                f"SpikeRollback goes back {needed} steps, but the checkpoints that are kept may reach back only "
                f"{run.rollback_reach:g}, and a spike would then end the run. Raise the checkpointer's keep_last.",
                stacklevel=2,
            )
        if not run.resumed:
            run.request_checkpoint()

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.rollbacks and run.step % run.log_every == 0:
            run.log({"rollbacks": run.rollbacks})
        self._step, limit = run.step, self._limit()
        if math.isfinite(run.loss) and run.loss <= limit:
            self._good_losses.append(run.loss)
            self._bad_steps = 0
            return
        if _had_no_loss(run, result):
            if self._bad_steps:  # Inside a spike it counts, so that a rollback still reaches the spike's first step.
                self._bad_steps += 1
            return
        self._bad_steps += 1
        if self._bad_steps < self._patience:
            return
        bound = f"over {limit:.4g} or " if math.isfinite(limit) else ""
        problem = f"At step {run.step} the loss is {run.loss:.4g}, and {bound}not finite for {self._bad_steps} steps"
        if run.rollbacks >= self._max_rollbacks:
            raise FloatingPointError(f"{problem}. The run has used up max_rollbacks={self._max_rollbacks}.")
        if run.is_main:
            log.warning("%s: rollback %d of at most %d.", problem, run.rollbacks + 1, self._max_rollbacks)
        run.request_rollback(min(self._bad_steps + self._lookback, run.step))

    def _limit(self) -> float:
        """Return the highest loss that counts as good."""
        if len(self._good_losses) < self._min_history:
            return math.inf
        median = statistics.median(self._good_losses)
        deviation = _DEVIATIONS_PER_MAD * statistics.median([abs(loss - median) for loss in self._good_losses])
        return median + self._threshold * max(deviation, 0.01 * abs(median))

    def state_dict(self) -> dict[str, Any]:
        return {"good": list(self._good_losses), "bad_steps": self._bad_steps, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._good_losses = deque(state["good"], self._good_losses.maxlen)
        self._bad_steps, self._step = state["bad_steps"], state["step"]


def _had_no_loss(run: Run, result: StepResult) -> bool:
    """Return whether `run.loss` is NaN only because a step returned None or had no weight. All ranks agree."""
    if not math.isnan(run.loss):
        return False
    has_diverged = bool(result.weight != 0) and not result.loss.isfinite().all()
    return not run.ranks.maximum([has_diverged])[0]
