"""Learning-rate schedules: a linear warm-up, then one of four shapes."""

import bisect
import math
from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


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

    return LambdaLR(optimizer, factor)
