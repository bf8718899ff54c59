"""What a run logs: weighted means that stay on the device until they are reported, and `Media`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor

from treadle.trainloop.checks import check_count
from treadle.trainloop.distributed.devices import moved_to, widest_float
from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.distributed.tensors import full_tensor, is_dtensor, widen, widen_on
from treadle.trainloop.resume import names

_MAX_BINS = 100_000


@dataclass(frozen=True)
class Binned:
    """A metric that is averaged separately in each of several bins, such as the loss by noise level.

    Return it in `StepResult.metrics`. Each bin that has samples is logged as `NAME/LOW-HIGH`, with the bin's edges.

    Attributes:
        values: The value of each sample, of shape `[batch]`.
        by: The quantity that decides each sample's bin, of shape `[batch]`. A sample outside the range counts in the
            nearest bin.
        bins: The number of bins. They have equal widths.
        low: The lower edge of the first bin.
        high: The upper edge of the last bin.
    """

    values: Tensor
    by: Tensor
    _: KW_ONLY
    bins: int = 10
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        check_count("bins", self.bins, 1, _MAX_BINS)
        if self.low == self.high or not -math.inf < self.high - self.low < math.inf:
            raise ValueError(f"low is {self.low!r} and high is {self.high!r}; they must be finite, and differ.")


@dataclass(frozen=True)
class Media:
    """An image, a video, a sound or another value that is not a number, for `Run.log_media`.

    | `kind` | `data` |
    |---|---|
    | `"image"` | `[C, H, W]`, or `[N, C, H, W]` for a grid, as uint8 or as floats in [0, 1] |
    | `"video"` | `[C, T, H, W]`, or `[N, C, T, H, W]` for a grid, as uint8 or as floats in [0, 1] |
    | `"audio"` | `[samples]` or `[channels, samples]`, as floats in [-1, 1] |
    | `"spectrogram"` | `[bands, frames]` on a log scale, with the lowest band first |
    | `"histogram"` | a tensor of any shape |
    | `"text"` | a string |

    Attributes:
        kind: What `data` holds, from the table.
        data: The tensor or the text.
        rate: Frames per second for a video, or samples per second for audio.
    """

    kind: Literal["image", "video", "audio", "spectrogram", "histogram", "text"]
    data: Tensor | str
    _: KW_ONLY
    rate: float | None = None


def as_scalar(value: float | Tensor, device: torch.device | None = None) -> float | Tensor:
    """Return a one-element tensor as a scalar that is ready for summing, and a number as it is.

    A tensor on the CPU gets the type that `device` sums in, since a float64 there would make the device's sum one too.
    """
    if not isinstance(value, Tensor):
        return value
    value = full_tensor(value) if is_dtensor(value) else value
    return value.detach().to(widest_float(device if device and value.is_cpu else value.device)).reshape(())


def weighted(value: float | Tensor, weight: float | Tensor) -> float | Tensor:
    """Return value × weight, or 0 if the weight is: the mean of an empty batch is NaN, and must not count."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0.0)
    return value * weight if weight else 0.0


class Metrics:
    """Running means of named values, which the trainer reports every `log_every` steps. See `Run.metrics`.

    Each rank keeps its own sums, on the device. Adding a value never waits for the device or for other ranks.

    Args:
        ranks: The ranks over which `compute` averages.

    Attributes:
        per_rank: Always True. It tells a checkpointer to save the state of each rank.
    """

    per_rank = True

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._means: dict[str, tuple[Any, Any]] = {}
        self._bins: dict[tuple[str, int, float, float], Tensor] = {}
        self._peaks: dict[str, tuple[float, int]] = {}  # The largest value of each name, and its step.

    def add(self, name: str, value: float | Tensor | Binned, *, weight: float | Tensor = 1.0) -> None:
        """Add a value to the mean called `name`.

        Args:
            name: The name of the mean.
            value: A number, a tensor with one element, or a `Binned`.
            weight: How much the value counts in the mean. A `Binned` ignores it and counts each sample once.
        """
        if isinstance(value, float) and isinstance(weight, float):
            product: float | Tensor = value * weight if weight else 0.0
        elif isinstance(value, Binned):
            self._add_binned(name, value)
            return
        elif isinstance(value, tuple | list | Mapping):
            raise TypeError(
                f"The metric {name!r} is a {type(value).__name__}, but a mean needs a scalar. If these are the "
                f"arguments of an update, give the Trainer the object: metrics={{{name!r}: ...}}."
            )
        else:
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"The metric {name!r} has shape {tuple(value.shape)}; reduce it to a scalar.")
            weight = as_scalar(weight, self._ranks.device)
            product = weighted(as_scalar(value, self._ranks.device), weight)
        total, total_weight = self._means.get(name, (0.0, 0.0))
        self._means[name] = total + product, total_weight + weight

    def add_peak(self, name: str, value: float, step: int) -> None:
        """Track the largest `value` under `name`. It is reported as `peak_NAME`, and its `step` as `peak_NAME_step`."""
        if name not in self._peaks or value > self._peaks[name][0]:
            self._peaks[name] = value, step

    def _add_binned(self, name: str, binned: Binned) -> None:
        values, by = (widen_on(each, self._ranks.device).flatten() for each in (binned.values, binned.by))
        if values.shape != by.shape:
            raise ValueError(f"The binned metric {name!r} has {len(values)} values but {len(by)} positions.")
        index = ((by - binned.low) * binned.bins / (binned.high - binned.low)).long().clamp(0, binned.bins - 1)
        # A mask rather than index_add_, whose order of summation varies on CUDA.
        member = index == torch.arange(binned.bins, device=index.device)[:, None]
        totals = torch.stack([torch.where(member, values, 0.0).sum(1), member.sum(1).to(values.dtype)], dim=1)
        key = (name, binned.bins, binned.low, binned.high)
        self._bins[key] = self._bins[key] + totals if key in self._bins else totals

    def compute(self) -> dict[str, float]:
        """Return the means and peaks over all ranks, by name, without clearing them.

        Every rank must call it. The ranks may have added different names.
        """
        merged: dict[str, tuple[float, float]] = {}
        peaks: dict[str, float] = {}
        for sums, own_peaks in self._ranks.gather((self._sums(), self._peaks)):
            for name, total, weight in sums:
                before = merged.get(name, (0.0, 0.0))
                merged[name] = before[0] + total, before[1] + weight
            for name, (value, step) in own_peaks.items():
                group, slash, last = name.rpartition("/")
                if value > peaks.get(peak := f"{group}{slash}peak_{last}", -math.inf):
                    peaks |= {peak: value, f"{peak}_step": step}
        means = {name: total / weight for name, (total, weight) in merged.items() if weight}
        return means | {name: value for name, value in peaks.items() if name not in means}

    def clear(self) -> None:
        """Discard all the values that were added on this rank."""
        self._means.clear()
        self._bins.clear()
        self._peaks.clear()

    def _sums(self) -> list[tuple[str, float, float]]:
        """Return the name, the sum of value × weight and the sum of weights, for each mean and each bin."""
        sums = list(self._means.items())
        for (name, count, low, high), bins in self._bins.items():
            edges = [low + (high - low) * index / count for index in range(count + 1)]
            for index, (total, weight) in enumerate(bins):
                sums.append((f"{name}/{edges[index]:.4g}-{edges[index + 1]:.4g}", (total, weight)))
        numbers = map(float, to_numbers([part for _, pair in sums for part in pair]))
        return [(name, next(numbers), next(numbers)) for name, _ in sums]

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums and peaks since the last `clear`."""
        # On the CPU, since a load moves each stored sum to where the live one is, and MPS takes no float64.
        means = {
            name: tuple(part.cpu() if isinstance(part, Tensor) else part for part in parts)
            for name, parts in self._means.items()
        }
        bins = [(key, sums.cpu()) for key, sums in self._bins.items()]
        state, sharers = {"means": means, "bins": bins, "peaks": dict(self._peaks)}, self._ranks.data_parallel.sharers
        return state if sharers is None else state | {names.SHARERS_KEY: sharers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        self.clear()
        self._add_state(state)

    def load_rank_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Restore from all the `states` of a run with another number of ranks. Each value still counts once."""
        self.clear()
        for state in states[self._ranks.rank :: self._ranks.world_size]:
            self._add_state(state)

    def _add_state(self, state: Mapping[str, Any]) -> None:
        # Each of the ranks that share a batch counts it, and their number may have changed.
        scale = len(self._ranks.data_parallel.sharers or [0]) / len(state.get(names.SHARERS_KEY, [0]))
        for name, parts in state["means"].items():
            total, weight = (widen_on(part, self._ranks.device) if isinstance(part, Tensor) else part for part in parts)
            before = self._means.get(name, (0.0, 0.0))
            self._means[name] = before[0] + scale * total, before[1] + scale * weight
        for key, bins in state["bins"]:
            self._bins[key] = self._bins.get(key, 0.0) + scale * widen_on(bins, self._ranks.device)
        for name, (value, step) in state.get("peaks", {}).items():
            self.add_peak(name, value, step)


def add_update(metrics: Metrics, prefix: str, loss: float, weight: float, step: int) -> None:
    """Count an update that was made: its loss, and that it was not skipped. Every step calls this, so it is direct."""
    means, loss_name, skipped_name = metrics._means, prefix + "loss", prefix + "skipped"
    total, total_weight = means.get(loss_name, (0.0, 0.0))
    means[loss_name] = total + loss * weight, total_weight + weight
    skips, steps = means.get(skipped_name, (0.0, 0.0))
    means[skipped_name] = skips, steps + 1.0
    metrics.add_peak(loss_name, loss, step)


def to_numbers(scalars: Sequence[float | Tensor]) -> list[float]:
    """Return scalars as Python numbers. The tensors among them are read together, in one sync with the device."""
    tensors = [widen(each).flatten() for each in scalars if isinstance(each, Tensor)]
    if not tensors:
        return cast(list[float], list(scalars))
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    numbers = iter(torch.cat([moved_to(tensor, like.device, like.dtype) for tensor in tensors]).tolist())
    return [next(numbers) if isinstance(each, Tensor) else each for each in scalars]
