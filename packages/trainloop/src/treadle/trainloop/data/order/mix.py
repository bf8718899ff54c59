"""`Mix`: several datasets as one."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from treadle.trainloop.checks import check_count
from treadle.trainloop.data.order.permutations import Indices, cumulative_shares, permute_each

_MAX_MIX_LENGTH = 2**53  # Shares of an epoch are worked out in floating point.
SHUFFLED_TOGETHER = 64


class Mix(Dataset[Any]):
    """Several map-style datasets as one, which a `Loader` samples in fixed proportions.

    Each dataset is read through before any of its samples repeats. In the next epoch it continues where it stopped.

    Args:
        datasets: The map-style datasets.
        weights: A weight for each dataset. Dataset `i` supplies `weights[i] / sum(weights)` of each epoch's samples.
        length: The number of samples in an epoch. The default is the sum of the datasets' lengths.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], *, length: int | None = None) -> None:
        shares = cumulative_shares(weights, len(datasets), "datasets")
        self.datasets = list(datasets)
        self._lengths = [len(dataset) for dataset in datasets]
        if length is not None:
            check_count("length", length, 1, _MAX_MIX_LENGTH)
        self._length = sum(self._lengths) if length is None else int(length)
        self._edges = [0, *(round(float(edge) * self._length) for edge in shares)]
        for index, weight in enumerate(weights):
            if weight and not self._lengths[index]:
                raise ValueError(f"Dataset {index} of the mix is empty, but has weight {weight}.")
            if weight and self._edges[index] == self._edges[index + 1]:
                raise ValueError(f"Dataset {index} gets none of the {self._length} samples of an epoch. Raise length=.")

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""
        return self._length

    def __getitem__(self, index: int) -> Any:
        """Return the sample at `index` of the first epoch, unshuffled."""
        if not 0 <= index < self._length:
            raise IndexError(index)
        which = bisect.bisect_right(self._edges, index) - 1
        return self.datasets[which][(int(index) - self._edges[which]) % self._lengths[which]]


def sets_of(dataset: Any) -> tuple[list[Any], list[int]]:
    """Return the sets of a `Mix`, and how many samples of an epoch each has. Any other dataset is one set."""
    if not isinstance(dataset, Mix):
        return [dataset], [len(dataset)]
    return dataset.datasets, [high - low for low, high in itertools.pairwise(dataset._edges)]


def interleave(positions: Indices, counts: Sequence[int], key: int) -> Indices:
    """Shuffle the sets of a mix together, but keep each one's samples nearly in their order, as shards need.

    Returns a slot for each position of an epoch, as `permute` would. Each set has `counts` of the slots, end to end.
    """
    total = sum(counts)
    runs, in_run = np.divmod(positions, SHUFFLED_TOGETHER)
    lengths = np.minimum(total - runs * SHUFFLED_TOGETHER, SHUFFLED_TOGETHER)
    slots = []
    for position in (positions - in_run + permute_each(in_run, lengths, runs, key)).tolist():
        # Each set takes evenly spread positions, of those that the sets before it have left.
        left = total
        for count in counts:
            if (position + 1) * count // left > (before := position * count // left):
                slots.append(total - left + before)
                break
            position, left = position - before, left - count
    return np.array(slots, dtype=np.int64)


def interleaved_between(start: int, stop: int, counts: Sequence[int]) -> list[range]:
    """Return, for each set, a range of its slots that holds all that `interleave` gives from `start` to `stop`."""
    left, ranges = sum(counts), []
    start, stop = start - start % SHUFFLED_TOGETHER, min(left, stop + -stop % SHUFFLED_TOGETHER)
    for count in counts:
        ranges.append(own := range(start * count // max(left, 1), stop * count // max(left, 1)))
        start, stop, left = start - own.start, stop - own.stop, left - count
    return ranges
