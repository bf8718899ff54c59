import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from treadle.callbacks.checks import check_choice, check_integer, check_positive
from treadle.trainloop import Callback, Run, StepResult


class EveryN(Callback, stored_as="every_n"):
    """Calls a function every so many steps or seconds, for periodic work such as logging samples.

    The function runs after a step, on every rank, inside `Run.evaluating`. So it can call the model and draw random
    numbers without changing training. It runs before its step's checkpoint, so a resume from that checkpoint neither
    skips nor repeats it. Instead of giving a function, you can write a subclass that overrides `work`.

    Args:
        every: The number of steps between calls.
        function: Called as `function(run, batch, result)`, with the step's last batch and its `StepResult`.
        every_s: Also call it when this many seconds of the run have passed since the last call. All ranks call it at
            the same step.
        step_size: How much one step counts for `every`. The function is called whenever `run.step * step_size` reaches
            or passes a multiple of `every`. Give the number of samples in a step to make `every` count samples.
        at_start: Also call it after step 1, which is the first moment that has a batch and a result.
        at_end: Also call it after the last step, `run.steps`. The run's length must be known in steps.
        barrier: Make each rank wait until all ranks have finished the call.
        weights: The weights that the model holds during the call, such as "ema". The default is the training weights.
    """

    draws_random = False
    in_replay = False

    def __init__(
        self,
        every: int | None = None,
        function: Callable[[Run, Any, StepResult], object] | None = None,
        *,
        every_s: float | None = None,
        step_size: int = 1,
        at_start: bool = False,
        at_end: bool = False,
        barrier: bool = False,
        weights: str | None = None,
    ) -> None:
        if every is None and every_s is None and not (at_start or at_end):
            raise ValueError("EveryN needs a period or a moment: pass every, every_s, at_start or at_end.")
        self._every = None if every is None else check_integer("every", every)
        self._every_s = None if every_s is None else check_positive("every_s", every_s)
        if not callable(function) and type(self).work is EveryN.work:
            raise ValueError("EveryN needs a function(run, batch, result), or a subclass that overrides work.")
        _check_arguments(function if function is not None and type(self).work is EveryN.work else self.work)
        self._function, self._step_size = function, check_integer("step_size", step_size)
        self._at_start, self._at_end = at_start, at_end
        self._barrier, self._variant = barrier, weights
        self._waited_s, self._checked_at = 0.0, time.monotonic()

    def work(self, run: Run, batch: Any, result: StepResult) -> None:
        """Do the periodic work. This calls `function`, unless a subclass overrides it."""
        assert self._function is not None
        self._function(run, batch, result)

    def on_fit_start(self, run: Run) -> None:
        check_choice("weights", self._variant, [None, *run.weight_variants])
        if self._at_end and run.steps is None:
            raise ValueError("at_end needs to know the last step: give the run a budget in steps.")
        self._checked_at = time.monotonic()

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if self._step_is_due(run) or self._time_is_due(run):
            with run.evaluating(self._variant):
                self.work(run, batch, result)
            if self._barrier:
                run.ranks.barrier()
            self._waited_s, self._checked_at = 0.0, time.monotonic()

    def _step_is_due(self, run: Run) -> bool:
        if (self._at_start and run.step == 1) or (self._at_end and run.step == run.steps):
            return True
        return bool(self._every and run.step * self._step_size % self._every < self._step_size)

    def _time_is_due(self, run: Run) -> bool:
        if self._every_s is None:
            return False
        before, self._checked_at = self._checked_at, time.monotonic()
        self._waited_s += self._checked_at - before
        return bool(run.ranks.maximum([self._waited_s >= self._every_s])[0])  # The ranks' clocks may disagree.

    def state_dict(self) -> dict[str, Any]:
        return {"waited_s": self._waited_s}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waited_s = state["waited_s"]


def _check_arguments(function: Callable[..., object]) -> None:
    """Refuse a function with the wrong signature now, since its first call may be hours away."""
    try:
        inspect.signature(function, follow_wrapped=False).bind("run", "batch", "result")
    except ValueError:  # Some built-ins have no signature.
        pass
    except TypeError as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise ValueError(f"EveryN calls {name} with (run, batch, result), which it does not take: {error}.") from None
