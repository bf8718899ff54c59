"""Learning rates: `schedule` shapes them, and `Schedulers` advances each phase's scheduler at the right time."""

import bisect
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau, SequentialLR

from treadle.trainloop.checks import check_number
from treadle.trainloop.run import Run
from treadle.trainloop.step import Phase, schedulers_of


def schedule(
    optimizer: Optimizer,
    decay: str = "constant",
    *,
    warmup: int = 0,
    decay_from: int | None = None,
    steps: int | None = None,
    floor: float = 0.0,
    power: float = 1.0,
    milestones: Sequence[int] = (),
    gamma: float = 0.1,
) -> LambdaLR:
    """Return a learning-rate scheduler with a linear warm-up, followed by a constant or decaying rate.

    It scales the rate of every parameter group, including groups that are added during the run. A checkpoint holds only
    the position in the schedule, so a resumed run follows the arguments that the script gives. In a hand-written loop,
    load the scheduler's state after the optimizer's.

    Args:
        optimizer: The optimizer. Its learning rates are the full rates, which the schedule scales.
        decay: What follows the warm-up: `"constant"`, `"polynomial"`, `"cosine"` or `"step"`.
        warmup: The number of warm-up steps. Step `i`, counted from 0, gets `(i + 1) / (warmup + 1)` of the full rate.
        decay_from: Hold the full rate until this step, and only then start a polynomial or cosine decay. By default the
            decay starts right after the warm-up.
        steps: The step at which a polynomial or cosine decay reaches `floor`. It counts the warm-up too.
        floor: The final rate of a polynomial or cosine decay, as a fraction of the full rate.
        power: The exponent of a polynomial decay. 1 gives a linear decay.
        milestones: The steps at which `"step"` multiplies the rate by `gamma`. They count the warm-up too.
        gamma: The factor that `"step"` applies at each milestone.
    """
    if decay not in ("constant", "polynomial", "cosine", "step"):
        raise ValueError(f"decay is {decay!r}; choose constant, polynomial, cosine or step.")
    if decay in ("polynomial", "cosine") and steps is None:
        raise ValueError(f"A {decay} schedule needs steps=, the length of the run.")
    if decay == "step" and not milestones:
        raise ValueError("A step schedule needs milestones=, the steps at which the rate falls.")
    for name, value in {"warmup": warmup, "floor": floor, "power": power, "gamma": gamma}.items():
        check_number(name, value)
    for milestone in milestones:
        check_number("One of the milestones", milestone, most=math.inf)
    if steps is not None:
        check_number("steps", steps, most=math.inf)
    if decay_from is not None:
        if decay not in ("polynomial", "cosine") or steps is None:
            raise ValueError(f"decay_from is for a polynomial or cosine schedule, and this one is {decay!r}.")
        check_number("decay_from", decay_from, warmup, steps)
    drops, start = sorted(milestones), warmup if decay_from is None else decay_from

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / (warmup + 1)
        if decay == "step":
            return gamma ** bisect.bisect_right(drops, step)
        if decay == "constant" or steps is None:
            return 1.0
        done = min(max(step - start, 0) / max(steps - start, 1), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if decay == "cosine" else math.pow(1 - done, power)
        return floor + (1 - floor) * left

    return _Schedule(optimizer, factor)


class _Schedule(LambdaLR):
    """A `LambdaLR` that sets the rates again when it is loaded, and takes in groups that the optimizer gains."""

    def take_in_new_groups(self) -> None:
        """Schedule the groups that were added to the optimizer, each from the rate that it was given."""
        groups = self.optimizer.param_groups
        self.lr_lambdas = [self.lr_lambdas[0]] * len(groups)
        for group in groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", copy.copy(group["lr"])))

    def get_lr(self) -> Any:
        if len(self.lr_lambdas) != len(self.optimizer.param_groups):
            self.take_in_new_groups()
        return super().get_lr()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.take_in_new_groups()
        _refresh_rates(self)


class Schedulers:
    """The schedulers of a run. Each stands still until its phase starts."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        pairs = [(phase, scheduler) for phase in phases for scheduler in schedulers_of(phase)]
        self._plateaus = [(phase, each) for phase, each in pairs if isinstance(each, ReduceLROnPlateau)]
        self._timed = [(phase, each) for phase, each in pairs if not isinstance(each, ReduceLROnPlateau)]
        self.monitors = [phase.monitor for phase, _ in self._plateaus]  # The validation metrics that they follow.

    def advance(self, every: Literal["step", "epoch"], steps_done: int) -> None:
        """Advance those that follow steps, or those that follow epochs, when one has ended."""
        for phase, scheduler in self._timed:
            if phase.scheduler_every == every and steps_done > phase.start:
                _step(scheduler, phase)

    def after_validation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Give each `ReduceLROnPlateau` its metric."""
        for phase, scheduler in self._plateaus:
            if (value := run.value_to_follow(phase.monitor, metrics)) is not None and run.step > phase.start:
                scheduler.step(value)

    def catch_up(self, steps_done: int, epochs_done: int) -> None:
        """Take new schedulers to where they would be if they had been in the run from its start."""
        for phase, scheduler in self._timed:
            place = max(steps_done - phase.start, 0)
            if phase.scheduler_every == "epoch":  # The epochs that have ended since the phase started.
                place = math.ceil(epochs_done * place / max(steps_done, 1))
            if isinstance(scheduler, LambdaLR) and scheduler.last_epoch < place:  # Its rate depends on no earlier one.
                scheduler.last_epoch = place - 1
            for _ in range(getattr(scheduler, "last_epoch", 0), place):
                _step(scheduler, phase)

    def refresh(self) -> None:
        """Work out the next step's rates again, as a run that has been extended needs."""
        for _, scheduler in self._timed:
            _refresh_rates(scheduler)


def _step(scheduler: LRScheduler, phase: Phase) -> None:
    # A schedule follows the count of steps, skipped ones too. torch would warn of that as a mistake.
    getattr(scheduler, "optimizer", phase.optimizer)._opt_called = True  # type: ignore[union-attr]
    scheduler.step()


def _refresh_rates(scheduler: LRScheduler) -> None:
    """Ask a `LambdaLR`'s functions again for the rates of the next step. Other schedulers store their whole shape.

    A loaded optimizer has the rates of the schedule that it was saved with. At the end of a cosine those are 0.
    """
    if isinstance(scheduler, SequentialLR):
        current = scheduler._schedulers[bisect.bisect_right(scheduler._milestones, scheduler.last_epoch)]
        _refresh_rates(current)
        if isinstance(current, LambdaLR):
            scheduler._last_lr = current.get_last_lr()
    if not isinstance(scheduler, LambdaLR) or scheduler.last_epoch < 0:  # Below 0 it waits for its turn in a sequence.
        return
    for index, group in enumerate(
        scheduler.optimizer.param_groups[: min(len(scheduler._last_lr), len(scheduler.lr_lambdas))]
    ):
        if group["lr"] != scheduler._last_lr[index]:  # Something else has set the rate since, and that stands.
            continue
        rate = scheduler._last_lr[index] = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
