"""Weighted means that stay on the device until they are reported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.trainloop.ranks import Ranks

Totals = dict[str, tuple[float, float]]
"""Per name, the sum of value × weight and the sum of weights."""


@dataclass(frozen=True)
class Binned:
    """Per-sample `values` to average in equal bins of `by`, such as loss by noise level. Both are [batch].

    Bin `i` is reported as `name/low-high`. Positions outside the range count in the nearest bin.
    """

    values: Tensor
    by: Tensor
    _: KW_ONLY
    bins: int = 10
    low: float = 0.0
    high: float = 1.0


def widest_float(device: torch.device) -> torch.dtype:
    """Sums over millions of samples need float64, which MPS lacks."""
    return torch.float32 if device.type == "mps" else torch.float64


def widen(value: Tensor) -> Tensor:
    """Detach, and make fit for summing."""
    return value.detach().to(widest_float(value.device))


def weighted(value: float | Tensor, weight: float | Tensor) -> float | Tensor:
    """Their product. The mean over a batch with nothing in it is NaN, and must count for nothing."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0.0)
    return value * weight if weight else 0.0


class Metrics:
    """Running means of one rank. Adding never waits for the device or for other ranks."""

    per_rank = True

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._means: dict[str, list[Any]] = {}
        self._bins: dict[tuple[str, int, float, float], Tensor] = {}

    def add(self, name: str, value: float | Tensor | Binned, *, weight: float | Tensor = 1.0) -> None:
        """Count a scalar `weight` times in the mean called `name`. In a `Binned`, each sample counts once."""
        if type(value) is float and type(weight) is float and weight and name in self._means:
            totals = self._means[name]  # The loop's own metrics come this way, at every step.
            totals[0], totals[1] = totals[0] + value * weight, totals[1] + weight
            return
        if isinstance(value, Binned):
            self._add_binned(name, value)
            return
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"The metric {name!r} has shape {tuple(value.shape)}; reduce it to a scalar.")
            value = widen(value).reshape(())
        if isinstance(weight, Tensor):
            weight = widen(weight).reshape(())
        totals = self._means.setdefault(name, [0.0, 0.0])
        totals[0] = totals[0] + weighted(value, weight)
        totals[1] = totals[1] + weight

    def _add_binned(self, name: str, binned: Binned) -> None:
        values, by = widen(binned.values).flatten(), widen(binned.by).flatten()
        if values.shape != by.shape:
            raise ValueError(f"The binned metric {name!r} has {len(values)} values but {len(by)} positions.")
        index = ((by - binned.low) * binned.bins / (binned.high - binned.low)).long().clamp(0, binned.bins - 1)
        # A mask rather than index_add_, whose order of summation varies on CUDA.
        member = index == torch.arange(binned.bins, device=index.device)[:, None]
        totals = torch.stack([torch.where(member, values, 0.0).sum(1), member.sum(1).to(values.dtype)], dim=1)
        key = (name, binned.bins, binned.low, binned.high)
        self._bins[key] = self._bins[key] + totals if key in self._bins else totals

    def compute(self) -> dict[str, float]:
        """The means over all ranks. Every rank must call it, though they need not have added the same names."""
        totals = _merge(self._ranks.gather(self._totals()))
        return {name: total / weight for name, (total, weight) in totals.items() if weight}

    def clear(self) -> None:
        """Forget everything added."""
        self._means.clear()
        self._bins.clear()

    def _totals(self) -> Totals:
        tensors = [part for totals in self._means.values() for part in totals if isinstance(part, Tensor)]
        numbers = iter(to_host([*tensors, *self._bins.values()]))

        def read(part: float | Tensor) -> float:
            return next(numbers) if isinstance(part, Tensor) else float(part)

        means = {name: (read(total), read(weight)) for name, (total, weight) in self._means.items()}
        bins = {}
        for name, count, low, high in self._bins:
            edges = [low + (high - low) * index / count for index in range(count + 1)]
            for index in range(count):
                bins[f"{name}/{edges[index]:.4g}-{edges[index + 1]:.4g}"] = (next(numbers), next(numbers))
        return _merge([means, bins])

    def state_dict(self) -> dict[str, Any]:
        """The half-filled means."""
        return {"means": {name: tuple(totals) for name, totals in self._means.items()}, "bins": [*self._bins.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.clear()
        self._absorb(state)

    def load_rank_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Share out what another number of ranks had added, so that each value still counts once."""
        self.clear()
        for state in states[self._ranks.rank :: self._ranks.world_size]:
            self._absorb(state)

    def _absorb(self, state: Mapping[str, Any]) -> None:
        for name, parts in state["means"].items():
            totals = self._means.setdefault(name, [0.0, 0.0])
            for index, part in enumerate(parts):
                totals[index] = totals[index] + (part.to(self._ranks.device) if isinstance(part, Tensor) else part)
        for key, bins in state["bins"]:
            self._bins[key] = self._bins.get(key, 0.0) + bins.to(self._ranks.device)


def to_host(tensors: Sequence[Tensor]) -> list[float]:
    """All elements in order, for one sync with the device."""
    if not tensors:
        return []
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return torch.cat([tensor.flatten().to(like, non_blocking=True) for tensor in tensors]).tolist()


def _merge(parts: Iterable[Totals]) -> Totals:
    merged: Totals = {}
    for part in parts:
        for name, (total, weight) in part.items():
            before = merged.get(name, (0.0, 0.0))
            merged[name] = (before[0] + total, before[1] + weight)
    return merged
