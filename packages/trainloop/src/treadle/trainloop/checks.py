"""The values that decide whether an update is made, read together in the step's one sync with the device."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.trainloop.metrics import to_host, widen
from treadle.trainloop.ranks import Ranks


class Checks:
    """`pending` holds what callbacks have handed to `Run.check_finite`, and whom to tell of each."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.pending: list[tuple[Tensor, Callable[[float], None] | None]] = []
        self._read: list[tuple[float, Callable[[float], None] | None]] = []

    def read(self, agreed: Sequence[float | Tensor], own: Tensor | None) -> list[float]:
        """`agreed`, which is the same on all ranks, then the mean over ranks of `own` (or 0). Every rank must call it.

        The pending checks are read too, for `judge`.
        """
        ranks, pending, self.pending = self._ranks, self.pending, []
        shared = [torch.zeros(()) if own is None else own, *(value for value, _ in pending)]
        if ranks.world_size > 1 and (pending or own is not None):
            stacked = torch.stack([widen(value.to(ranks.device, non_blocking=True)).reshape(()) for value in shared])
            dist.all_reduce(stacked)
            shared = list(stacked / ranks.world_size)
        values = [*agreed, *shared]
        read = iter(to_host([widen(value) for value in values if isinstance(value, Tensor)]))
        numbers = [next(read) if isinstance(value, Tensor) else value for value in values]
        count = len(agreed) + 1
        self._read = [(number, then) for number, (_, then) in zip(numbers[count:], pending, strict=True)]
        return numbers[:count]

    def judge(self) -> bool:
        """Tell each check's owner its value, and return whether all are finite."""
        for number, then in self._read:
            if then is not None:
                then(number)
        return all(math.isfinite(number) for number, _ in self._read)
