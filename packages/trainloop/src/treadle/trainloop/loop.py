"""The training loop: a step, and what happens between two steps."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle.trainloop import generators
from treadle.trainloop.feed import Feed
from treadle.trainloop.loader import Draw
from treadle.trainloop.preemption import Preempted
from treadle.trainloop.run import Requests
from treadle.trainloop.saving import Saver
from treadle.trainloop.schedules import refresh_rates
from treadle.trainloop.state import TrainingState
from treadle.trainloop.step import Phase

log = logging.getLogger("treadle.trainloop")

Validate = Callable[[Callable[[], bool]], dict[str, float] | None]
"""Runs a validation pass, unless the function that it is given says to give up."""


@dataclass(frozen=True)
class Plan:
    """The trainer's arguments of the same names."""

    accumulate: int
    validate_every: int | str | None
    validate_first: bool
    validation_batches: int | None

    def __post_init__(self) -> None:
        others: dict[str, list[str | None]] = {
            "accumulate": [],
            "validate_every": [None, "epoch"],
            "validation_batches": [None],
        }
        for name, special in others.items():
            value = getattr(self, name)
            if value not in special and not (isinstance(value, int) and value >= 1):
                raise ValueError(f"{name} is {value!r}; it must be a whole number, at least 1.")


class Loop:
    """One call of `Trainer.fit`."""

    def __init__(
        self,
        state: TrainingState,
        plan: Plan,
        saver: Saver | None,
        feed: Feed,
        validate: Validate | None,
        steps: int | None,
        epochs: int | None,
    ) -> None:
        self._state, self._run, self._plan, self._saver = state, state.run, plan, saver
        self._feed, self._validate = feed, validate
        self._steps, self._epochs = (math.inf if budget is None else budget for budget in (steps, epochs))
        self._validate_every = plan.validate_every or (None if epochs is None else "epoch")
        self._preemption = state.preemption
        self._draws = feed.from_position(state.data.position)
        self._has_stepped = False

        self._schedulers: dict[str, list[Phase]] = {"step": [], "epoch": [], "plateau": []}
        for phase in (updater.phase for updater in state.updaters if updater.phase.scheduler is not None):
            plateau = isinstance(phase.scheduler, ReduceLROnPlateau)
            self._schedulers["plateau" if plateau else phase.scheduler_every].append(phase)
        self._run.can_validate = validate is not None and self._validate_every is not None
        if self._schedulers["plateau"] and not self._run.can_validate:
            raise ValueError("ReduceLROnPlateau follows validation, so it needs validation data and validate_every.")

        self._run.steps = steps
        if epochs is not None and (batches := feed.batches_per_epoch()) is not None:
            self._run.steps = int(min(self._steps, epochs * math.ceil(batches / plan.accumulate)))

    def fit(self, new_data: bool) -> None:
        """Resume, train to the budget or a stop, and wait for the last checkpoint."""
        run, state = self._run, self._state
        with self._preemption, run, ExitStack() as leaving:
            leaving.callback(lambda: self._draws.close())
            if self._saver is not None:
                leaving.enter_context(self._saver.writing())
            loaded = self._saver is not None and not state.settled and self._saver.load()
            if self._beyond_budget():
                return
            run.resumed, state.settled = loaded or state.settled, False
            self._begin(new_data)

            while (requests := self._between_steps()) is None:
                self._step()

            state.generators.park()
            if self._saver is not None:
                self._saver.checkpoints.wait()
            state.settled = True
            if self._cut_short(requests):
                if run.is_main:
                    advice = (
                        "Run it again to go on." if self._saver else "There is no checkpointer, so it is not saved."
                    )
                    log.warning("Stopped at step %d, before the end of the run. %s", run.step, advice)
                self._preemption.signalled = False
                raise Preempted(run.step)
            run.fire("on_fit_end")

    def _step(self) -> None:
        """A whole step."""
        run, state = self._run, self._state
        window = self._next_window()
        if state.windows - 1 not in state.dropped:
            run.fire("on_step_start")
            for draw in window:
                run.fire("on_batch", draw.batch)

            outcomes = [each.update(window) for each in state.updaters if run.step >= each.phase.start]
            if state.scaler is not None:
                self._update_scale()
            run._engine.share_buffers()
            self._advance_schedulers("step")

            result, run.loss, samples, updated = outcomes[0]
            run.samples, run.skipped, self._has_stepped = run.samples + samples, not updated, True
            run._advance(_last_batch(window), result)
            state.owes_validation = isinstance(self._validate_every, int) and run.step % self._validate_every == 0
            if self._saver is not None:
                self._saver.after_step()
        if window[-1].last:
            run.epoch, state.epoch_began = run.epoch + 1, run.step
            self._advance_schedulers("epoch")
            run.fire("on_epoch_end")
            state.owes_validation |= self._validate_every == "epoch"

    def _between_steps(self) -> Requests | None:
        """Roll back, validate and save, in that order, as all ranks agree. A bad step is never saved.

        Returns None to go on, or else the requests that stand as the loop ends.
        """
        run = self._run
        requests = self._agree()
        if requests.validation:
            self._state.owes_validation = True
        if not requests.rollback and self._validation_is_due():
            if not requests.unfinished:
                self._validate_now()
            requests = Requests._make(map(max, requests, self._agree()))
        if requests.rollback:
            self._roll_back(requests.rollback)
            requests = requests._replace(checkpoint=True)

        leaving = requests.stop or self._finished()
        if leaving and self._has_stepped and run.step % run.log_every and not self._cut_short(requests):
            run._report()  # The means stay as they are, in case the run is extended.
        if self._saver is not None:
            if self._has_stepped:
                self._saver.snapshot()
            if requests.checkpoint or (leaving and self._saver.saved_step != run.step):
                self._saver.save()
        return requests if leaving else None

    def _begin(self, new_data: bool) -> None:
        run, state = self._run, self._state
        state.adopt(self._feed.settings(), self._feed.batch_size, new_data)
        if run.is_main and run.resumed:
            log.info("Going on from step %d.", run.step)
        if run.is_main and self._saver is not None and (caveat := self._feed.caveat()):
            warnings.warn(caveat, stacklevel=4)
        if not run.model.training:  # Otherwise a submodule that the user has put in eval mode stays so.
            run.model.train()
        self._take_up_state()
        run.start()
        if self._plan.validate_first and run.step == 0:
            run.request_validation()

    def _take_up_state(self) -> None:
        run, state = self._run, self._state
        state.generators.activate(generators.derive(run.seed, "training", run.rank, run.step))
        state.updaters[0].clear_gradients()
        # Only for a new budget: a user's function may read state that has moved on since it chose the saved rate.
        if state.budget != (budget := (self._steps, self._epochs)):
            state.budget = budget
            for updater in state.updaters if run.step else ():
                refresh_rates(updater.phase.scheduler)
        self._draws.close()
        self._draws = self._feed.from_position(state.data.position)

    def _next_window(self) -> list[Draw]:
        """The batches of one step. A window ends with its epoch."""
        began = time.perf_counter()
        window = [next(self._draws)]
        while len(window) < self._plan.accumulate and not window[-1].last:
            window.append(next(self._draws))
        self._run.data_wait_s += time.perf_counter() - began
        self._state.data.position = window[-1].position
        self._state.windows += 1
        return window

    def _update_scale(self) -> None:
        assert self._state.scaler is not None
        if any(updater.unscaled for updater in self._state.updaters):
            self._state.scaler.update()
        for updater in self._state.updaters:
            updater.unscaled = False

    def _advance_schedulers(self, every: str) -> None:
        for phase in self._schedulers[every]:
            if phase.scheduler is not None and self._run.step >= phase.start + (every == "epoch"):
                # A schedule follows the count of steps, skipped ones too. torch would take that for a mistake.
                phase.optimizer._opt_called = True  # type: ignore[attr-defined]
                phase.scheduler.step()

    def _agree(self) -> Requests:
        if self._preemption.signalled:
            self._run.request_stop(unfinished=True)
        return self._run.take_requests()

    def _finished(self) -> bool:
        return self._run.step >= self._steps or self._run.epoch >= self._epochs

    def _beyond_budget(self) -> bool:
        """Whether a later call of `fit`, perhaps with other data, has taken the run past the end of this one."""
        run = self._run
        return run.step > self._steps or (run.epoch, run.step) > (self._epochs, self._state.epoch_began)

    def _cut_short(self, requests: Requests) -> bool:
        return requests.unfinished and (not self._finished() or self._validation_is_due())

    def _validation_is_due(self) -> bool:
        state = self._state
        if self._validate is None or state.validated == self._run.step:
            return False
        return state.owes_validation or self._finished()

    def _validate_now(self) -> None:
        run, state = self._run, self._state
        assert self._validate is not None
        if (metrics := self._validate(lambda: self._preemption.signalled)) is None:
            return
        # The extra validations, before the first step and after the last, must not change a run that is extended.
        for phase in self._schedulers["plateau"]:
            if phase.monitor not in metrics:
                raise ValueError(f"The scheduler follows {phase.monitor!r}, but validation gives {list(metrics)}.")
            if isinstance(phase.scheduler, ReduceLROnPlateau) and state.owes_validation and run.step > phase.start:
                phase.scheduler.step(metrics[phase.monitor])
        run.closing_validation = not state.owes_validation
        state.validated, state.owes_validation = run.step, False
        if self._saver is not None and self._saver.saved_step == run.step:
            run.request_checkpoint()  # The one that exists lacks these metrics, which retention may rank it by.
        run.end_validation(metrics)

    def _roll_back(self, bad_steps: int) -> None:
        run, state = self._run, self._state
        if self._saver is None:
            raise ValueError("A rollback was requested, but the trainer has no checkpointer.")
        left, rollbacks = run.step, run.rollbacks + 1
        dropped = sorted(state.dropped + state.last_windows(bad_steps))
        settings = state.fixed, state.free
        self._saver.rewind(max(left - bad_steps, 0))
        if state.fixed != settings[0]:
            raise ValueError(f"A rollback cannot go back to step {run.step}, which was trained on other data.")
        run.rollbacks, state.dropped, state.free = rollbacks, dropped, settings[1]
        if run.is_main:
            message = "Rolled back from step %d to step %d; the batches of the last %d steps will be left out."
            log.warning(message, left, run.step, bad_steps)
        self._has_stepped = False
        self._take_up_state()
        run.fire("on_restore")


def _last_batch(window: list[Draw]) -> Any:
    """This rank's own last batch, or the stand-in if it had none."""
    for draw in reversed(window):
        if draw.real:
            return draw.batch
    return window[0].batch
