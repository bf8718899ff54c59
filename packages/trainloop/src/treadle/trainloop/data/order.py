"""Which samples make up each batch of a map-style dataset.

The sample at a position is computed from the seed, so a resume can start anywhere without reading what came before.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.trainloop.data.batch import LoadedBatch, Position
from treadle.trainloop.distributed.ranks import DataParallel
from treadle.trainloop.resume import names
from treadle.trainloop.resume.generators import derive_seed

Indices = NDArray[np.int64]

_SORTED_UP_TO = 2**16
_ROUNDS = 6
_BATCHES_PER_LOOKUP = 1024


class Mix(Dataset[Any]):
    """Several datasets as one, for a `Loader`. Set `i` fills `weights[i] / sum(weights)` of each epoch.

    A set is gone through without repeats, and goes on in the next epoch from where it stopped.

    Args:
        length: Samples in an epoch; by default, the sum of the sets' lengths.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], *, length: int | None = None) -> None:
        shares = _cumulative_shares(weights, len(datasets), "datasets")
        self.datasets = list(datasets)
        self._lengths = [len(dataset) for dataset in datasets]
        self._starts = [0, *itertools.accumulate(self._lengths)]
        self._length = self._starts[-1] if length is None else length
        self._edges = [0, *(round(float(edge) * self._length) for edge in shares)]
        for index, weight in enumerate(weights):
            if weight and not self._lengths[index]:
                raise ValueError(f"Dataset {index} of the mix is empty, but has weight {weight}.")
            if weight and self._edges[index] == self._edges[index + 1]:
                raise ValueError(f"Dataset {index} gets none of the {self._length} samples of an epoch. Raise length=.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """Return the sample at `index` of the first epoch, unshuffled."""
        if not 0 <= index < self._length:
            raise IndexError(index)
        return self._fetch(int(self._pick(np.array([index]), 0, None)[0]))

    def _fetch(self, index: int) -> Any:
        """Return the sample at `index` of all the sets laid end to end."""
        which = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[which][index - self._starts[which]]

    def _pick(self, slots: Indices, epoch: int, seed: int | None) -> Indices:
        """Return the index to `_fetch` for each of an epoch's slots. With a seed, each set is shuffled."""
        picked = np.empty_like(slots)
        for which, (low, high) in enumerate(itertools.pairwise(self._edges)):
            if not (mine := (slots >= low) & (slots < high)).any():
                continue
            length = self._lengths[which]
            passes, places = np.divmod(slots[mine] - low + epoch * (high - low), length)
            if seed is not None:
                for turn in np.unique(passes):
                    now = passes == turn
                    places[now] = permute(places[now], length, derive_seed(seed, "mix", which, int(turn)))
            picked[mine] = self._starts[which] + places
        return picked


class SampleOrder:
    """The order in which a map-style dataset is read: as it is, shuffled, or by sampling with weights."""

    def __init__(self, dataset: Any, shuffle: bool, weights: Sequence[float] | None) -> None:
        self._dataset, self._length, self._shuffle = dataset, len(dataset), shuffle
        if weights is not None and isinstance(dataset, Mix):
            raise ValueError("A Mix has its own weights; it cannot take sample weights too.")
        self._shares = None if weights is None else _cumulative_shares(weights, self._length, "samples")
        # Reads the sample for an index that `batches` gave.
        self.fetch: Callable[[int], Any] = dataset._fetch if isinstance(dataset, Mix) else partial(getitem, dataset)

    def batches_per_epoch(self, batch_size: int, drop_last: bool, data_parallel: DataParallel) -> int:
        full, rest = divmod(self._length, batch_size * data_parallel.size)
        return full + bool(rest and not drop_last)

    def batches(
        self,
        start: Position,
        epochs: int | None,
        seed: int,
        batch_size: int,
        drop_last: bool,
        data_parallel: DataParallel,
    ) -> Iterator[LoadedBatch]:
        """Yield this rank's batches from `start` on, for `epochs` epochs or for ever. Ranks take samples in turn.

        They are not read yet: a batch's `data` holds each sample's index for `fetch`, and the seed to read it under.
        """
        stride = batch_size * data_parallel.size
        if self._length < (stride if drop_last else 1):
            raise ValueError(f"The dataset has {self._length} samples, too few for a batch of {stride} over all ranks.")
        offset = start.offset
        for epoch in itertools.islice(itertools.count(start.epoch), epochs):
            end = self._length
            # A resume with a larger batch may find less than a full one left. That one is short, not lost.
            if drop_last and end - offset >= stride:
                end -= (end - offset) % stride
            for block in range(offset, end, stride * _BATCHES_PER_LOOKUP):
                block_end = min(block + stride * _BATCHES_PER_LOOKUP, end)
                indices = self._indices(seed, epoch, np.arange(block, block_end, dtype=np.int64))
                for first in range(block, block_end, stride):
                    after = min(first + stride, end)
                    mine = range(first + data_parallel.rank, after, data_parallel.size)
                    samples = [(int(indices[at - block]), derive_seed(seed, epoch, at)) for at in mine or [first]]
                    position = Position(epoch + 1) if after == end else Position(epoch, after)
                    yield LoadedBatch(samples, position, is_padding=not mine, ends_epoch=after == end)
            offset = 0

    def _indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        """Return the index of the sample at each of an epoch's positions."""
        key = derive_seed(seed, "order", epoch)
        if self._shares is not None:
            uniform = (_scramble(positions.astype(np.uint64), key) >> np.uint64(11)) * 2.0**-53
            return np.searchsorted(self._shares, uniform, side="right").astype(np.int64)
        slots = permute(positions, self._length, key) if self._shuffle else positions
        if isinstance(self._dataset, Mix):
            return self._dataset._pick(slots, epoch, seed if self._shuffle else None)
        return slots

    def settings(self) -> dict[str, Any]:
        """Return all that the order depends on, but for the seed."""
        settings: dict[str, Any] = {names.DATA_LENGTH: self._length, names.SHUFFLE: self._shuffle}
        if self._shares is not None:
            settings[names.SAMPLE_WEIGHTS] = f"{derive_seed(self._shares.astype(np.float32).tobytes().hex()):016x}"
        if isinstance(self._dataset, Mix):
            settings[names.MIX] = f"{np.diff(self._dataset._edges).tolist()} of {self._dataset._lengths}"
        return settings


def _cumulative_shares(weights: Sequence[float], count: int, of: str) -> NDArray[np.float64]:
    """Check the weights, and return their running share of the total, which ends at exactly 1."""
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (count,):
        raise ValueError(f"There are {values.size} weights for {count} {of}.")
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError("Weights must be finite and not negative, and one must be positive.")
    totals = values.cumsum()
    return np.asarray(totals / totals[-1])


def permute(positions: Indices, length: int, key: int) -> Indices:
    """Look up positions in the permutation of `range(length)` that `key` stands for.

    Checkpoints store only the key and a position, so this function must never change.
    """
    if length <= _SORTED_UP_TO:
        return np.argsort(_scramble(np.arange(length, dtype=np.uint64), key), kind="stable")[positions].astype(np.int64)
    # A Feistel network permutes the next power of four. Values that land past the end go through it again.
    half = np.uint64(math.ceil((length - 1).bit_length() / 2))
    mask = np.uint64(2 ** int(half) - 1)
    keys = [derive_seed(key, turn) for turn in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in keys:
            left, right = right, left ^ (_scramble(right, round_key) & mask)
        values[pending] = (left << half) | right
        pending = values >= length
    return values.astype(np.int64)


def _scramble(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """Return, for each value, that element of the SplitMix64 stream that starts at `key`."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))
