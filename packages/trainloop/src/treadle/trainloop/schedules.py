"""Learning-rate schedules: a linear warm-up, then one of four shapes."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, SequentialLR


def schedule(
    optimizer: Optimizer,
    decay: str = "constant",
    *,
    warmup: int = 0,
    steps: int | None = None,
    floor: float = 0.0,
    power: float = 1.0,
    milestones: Sequence[int] = (),
    gamma: float = 0.1,
) -> LambdaLR:
    """Scale every group's rate. Step `i < warmup`, counted from 0, has `(i + 1) / (warmup + 1)` of it.

    A checkpoint holds only its position. Loaded after its optimizer, it sets the rates by the arguments given now.

    Args:
        decay: What follows the warm-up: "constant", "polynomial", "cosine" or "step".
        steps: Where "polynomial" and "cosine" arrive at `floor`, warm-up included.
        floor: The share of the rate that is left from then on.
        power: Of "polynomial"; 1 is linear.
        milestones: The steps, warm-up included, from which "step" multiplies the rate by another `gamma`.
    """
    if decay not in ("constant", "polynomial", "cosine", "step"):
        raise ValueError(f"decay is {decay!r}; choose constant, polynomial, cosine or step.")
    if decay in ("polynomial", "cosine") and steps is None:
        raise ValueError(f"A {decay} schedule needs steps=, the length of the run.")
    if decay == "step" and not milestones:
        raise ValueError("A step schedule needs milestones=, the steps at which the rate falls.")
    if warmup < 0:
        raise ValueError(f"warmup is {warmup}; it cannot be negative.")
    drops = sorted(milestones)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / (warmup + 1)
        if decay == "step":
            return gamma ** bisect.bisect_right(drops, step)
        if decay == "constant" or steps is None:
            return 1.0
        done = min((step - warmup) / max(steps - warmup, 1), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if decay == "cosine" else math.pow(1 - done, power)
        return floor + (1 - floor) * left

    return _Schedule(optimizer, factor)


class _Schedule(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        refresh_rates(self)


def refresh_rates(scheduler: LRScheduler | None) -> None:
    """Ask a `LambdaLR`'s functions again for the rates of the next step. Other schedulers store their whole shape.

    A loaded optimizer has the rates that the functions of the run before chose: at the end of a cosine, none at all.
    """
    if isinstance(scheduler, SequentialLR):
        current = scheduler._schedulers[bisect.bisect_right(scheduler._milestones, scheduler.last_epoch)]
        refresh_rates(current)
        if isinstance(current, LambdaLR):
            scheduler._last_lr = current.get_last_lr()
    if not isinstance(scheduler, LambdaLR) or scheduler.last_epoch < 0:  # Below 0 it waits for its turn in a sequence.
        return
    for index, group in enumerate(scheduler.optimizer.param_groups):
        if group["lr"] != scheduler._last_lr[index]:  # Something else has set the rate since, and that stands.
            continue
        rate = scheduler._last_lr[index] = scheduler.base_lrs[index] * scheduler.lr_lambdas[index](scheduler.last_epoch)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
