"""The decision to skip an update. The `Trainer` and hand-written loops both make it here, alike on every rank."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum

from torch import Tensor

from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.distributed.tensors import mean_over_ranks
from treadle.trainloop.metrics import to_numbers

# The arguments of one call of `Run.check_finite`: a value, and whom to tell of it. Then the same, once it is read.
FiniteCheck = tuple[Tensor, Callable[[float], None] | None]
CheckedValue = tuple[float, Callable[[float], None] | None]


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


def read_checks(
    checks: list[FiniteCheck], ranks: Ranks, same_on_all_ranks: Sequence[float | Tensor], to_average: Sequence[Tensor]
) -> tuple[list[float], list[float], list[CheckedValue]]:
    """Empty `checks`, and read their values together with the caller's own, in the step's one sync with the device.

    Returns the caller's two lists as numbers, and the checked values. All but `same_on_all_ranks` are means over the
    ranks, so every rank must call it.
    """
    means = mean_over_ranks([*to_average, *(value for value, _ in checks)], ranks)
    numbers = iter(to_numbers([*same_on_all_ranks, *means]))
    same, averaged = ([next(numbers) for _ in values] for values in (same_on_all_ranks, to_average))
    checked = [(next(numbers), tell) for _, tell in checks]
    checks.clear()
    return same, averaged, checked
