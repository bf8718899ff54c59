"""The decision to skip an update. The `Trainer` and hand-written loops both make it here, alike on every rank."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum

from torch import Tensor

from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.distributed.tensors import mean_over_ranks
from treadle.trainloop.metrics import to_numbers

CheckedValue = tuple[float, Callable[[float], None] | None]
"""A number that a callback asked `Run.check_finite` to check, and the function that wants to be told of it."""


class SkipReason(StrEnum):
    """Why an update is not made, in the words of the message."""

    RETURNED_NONE = "a step returned None"
    NO_WEIGHT = "its batches have no weight"
    EMPTY_BATCH_GAVE_NAN = "a batch of no weight gave gradients that are not finite"
    LOSS = "the loss is not finite"
    OVERFLOW = "the fp16 gradients overflowed"
    CHECK = "a callback found a value that is not finite"


def reason_to_skip(
    loss: float,
    checked: Sequence[CheckedValue],
    *,
    returned_none: bool = False,
    no_weight: bool = False,
    overflowed: bool = False,
    empty_batch_gave_nan: bool = False,
) -> SkipReason | None:
    """Return why the update must be skipped, or None if it may be made.

    Callbacks are told the values that they asked to have checked, unless the gradients are known to mean nothing.
    """
    if not (returned_none or no_weight or overflowed):
        for value, tell in checked:
            if tell is not None:
                tell(value)
    if empty_batch_gave_nan:
        return SkipReason.EMPTY_BATCH_GAVE_NAN
    if returned_none:
        return SkipReason.RETURNED_NONE
    if no_weight:
        return SkipReason.NO_WEIGHT
    if not math.isfinite(loss):
        return SkipReason.LOSS
    if overflowed:
        return SkipReason.OVERFLOW
    if checked and not all(math.isfinite(value) for value, _ in checked):
        return SkipReason.CHECK
    return None


class FiniteChecks:
    """Holds the tensors that callbacks give `Run.check_finite` until the step's one sync with the device."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.pending: list[tuple[Tensor, Callable[[float], None] | None]] = []

    def read(
        self, same_on_all_ranks: Sequence[float | Tensor] = (), to_average: Sequence[Tensor] = ()
    ) -> tuple[list[float], list[float], list[CheckedValue]]:
        """Read the pending values, and the caller's own with them, in one sync. Every rank must call it.

        Returns both arguments as numbers, and the pending values. Those and `to_average` are means over the ranks.
        """
        pending, self.pending = self.pending, []
        means = mean_over_ranks([*to_average, *(value for value, _ in pending)], self._ranks)
        numbers = iter(to_numbers([*same_on_all_ranks, *means]))
        same, averaged = ([next(numbers) for _ in values] for values in (same_on_all_ranks, to_average))
        return same, averaged, [(next(numbers), tell) for _, tell in pending]
