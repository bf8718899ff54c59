"""Which checkpoints to keep."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any one rule wants it. `Checkpointer` documents the rules."""

    last: int | None
    every: int | None = None
    steps: frozenset[int] = frozenset()
    best: int = 0
    metric: str | None = None
    mode: str = "min"

    def is_permanent(self, step: int) -> bool:
        return self.last is None or step in self.steps or (self.every is not None and step % self.every == 0)

    def expired(self, sound: Mapping[int, Mapping[str, float]], saved: int) -> list[int]:
        """The steps to remove once step `saved` is durable, given the metrics of each checkpoint that looks sound.

        Later steps are neither counted nor removed. They belong to an earlier attempt, and one may be damaged
        in a way that only reading it shows, so they must not push out the checkpoint that is known to be good.
        """
        if self.last is None:
            return []
        steps = sorted(step for step in sound if step <= saved)
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * sound[step].get(self.metric or "", math.nan), step) for step in steps)
        ranked = sorted(pair for pair in scores if not math.isnan(pair[0]))
        kept = {saved, *steps[-self.last :], *(step for _, step in ranked[: self.best])}
        return [step for step in steps if step not in kept and not self.is_permanent(step)]
