"""A data loader whose order and randomness depend on the seed and the position alone."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from treadle.trainloop import generators, workers
from treadle.trainloop.order import Order

_BATCHES_PER_LOOKUP = 1024


class Position(NamedTuple):
    """How far the data has been read.

    `offset` counts the samples of all ranks for a map-style `Loader`, and otherwise this rank's batches.
    `state` is the data's own, where it keeps one. `ended` says that this rank's share of the epoch is used up.
    """

    epoch: int = 0
    offset: int = 0
    state: Any = None
    ended: bool = False


@dataclass(slots=True)
class Draw:
    """A batch, and the position after it. A batch that is not `real` stands in on a rank whose share has run out."""

    batch: Any
    position: Position
    real: bool = True
    last: bool = False


class Loader:
    """Batches from a dataset, shared out among the ranks, resumable at any position.

    While a sample is read, Python's, NumPy's and torch's generators are seeded by the seed, the epoch and the sample's
    position. So augmentations need nothing special, and the number of workers or ranks does not change them.

    An iterable dataset is taken as this rank's own share. It resumes through its `state_dict` and `load_state_dict`,
    and is read by one worker at most, which keeps its order the same for any `workers`.

    Args:
        dataset: Anything with `len` and indexing, a `Mix`, or an iterable of samples.
        batch_size: Per rank.
        weights: One per sample. An epoch is then `len(dataset)` draws with replacement.
        drop_last: Leave out an epoch's last samples if they do not fill a batch on every rank.
        seed: By default the trainer's, or 0 without one.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        weights: Sequence[float] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        if batch_size < 1 or workers < 0:
            raise ValueError(f"batch_size must be at least 1 and workers at least 0, not {batch_size} and {workers}.")
        self.dataset, self.batch_size, self.workers = dataset, batch_size, workers
        self.drop_last, self.seed = drop_last, seed
        self._collate = collate_fn or default_collate
        indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        self._order = None
        if indexable and not isinstance(dataset, IterableDataset):
            self._order = Order(dataset, shuffle, weights)
        elif not hasattr(dataset, "__iter__"):
            raise TypeError(f"A dataset needs __len__ and __getitem__, or __iter__; got {type(dataset).__name__}.")
        elif shuffle or weights is not None:
            raise ValueError("An iterable dataset sets its own order, so it takes neither shuffle nor weights.")
        self._position = Position()

    def __len__(self) -> int:
        """Batches in an epoch."""
        if self._order is None:
            raise TypeError("A Loader over an iterable dataset has no length.")
        full, rest = divmod(self._order.length, self.batch_size * _place()[1])
        return full + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """For a hand-written loop: the rest of the current epoch. Without `drop_last`, ranks may differ by a batch."""
        if self._position.ended:
            self._position = Position(self._position.epoch + 1, 0, self._position.state)
        with closing(self._draws(self._position, self.seed or 0, epochs=1)) as draws:
            epoch = self._position.epoch
            for draw in draws:
                self._position = draw.position
                if draw.real:
                    yield draw.batch
        self._position = Position(epoch + 1, 0, self._position.state)

    def state_dict(self) -> dict[str, Any]:
        """For a hand-written loop: the position after the last batch that was handed out."""
        return self._position._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self._position = Position(**state)

    @property
    def per_rank(self) -> bool:
        """Whether `state_dict` differs between ranks, as it does for an iterable dataset."""
        return self._order is None

    def _draws(self, start: Position, seed: int, epochs: int | None, pin: bool = False) -> Generator[Draw, None, None]:
        """The batches from `start` on. One set of workers serves all the epochs of a map-style dataset."""
        if self._order is None:
            stream = _Stream(self, start, generators.derive(seed, "stream", _place()[0]))
            loaded = _in_workers(stream, None, min(self.workers, 1), pin) if self.workers else iter(stream)
            for batch, position in loaded:
                yield Draw(batch, position)
            return
        jobs, to_read = itertools.tee(self._jobs(self._order, start, seed, epochs))
        reader, keys = _Reader(self._order, self._collate), (keys for keys, _ in to_read)
        batches = _in_workers(reader, keys, self.workers, pin) if self.workers else map(reader.in_process, keys)
        for batch, (_, draw) in zip(batches, jobs, strict=True):
            yield Draw(batch, *draw)

    def _jobs(
        self, order: Order, start: Position, seed: int, epochs: int | None
    ) -> Iterator[tuple[list[tuple[int, int]], tuple[Position, bool, bool]]]:
        """For each batch of this rank: its samples' indices and seeds, and the rest of its `Draw`."""
        rank, world_size = _place()
        stride = self.batch_size * world_size
        if order.length < (stride if self.drop_last else 1):
            raise ValueError(f"The dataset has {order.length} samples, too few for a batch of {stride} over all ranks.")
        offset = start.offset
        for epoch in itertools.islice(itertools.count(start.epoch), epochs):
            end = order.length
            if self.drop_last:
                # A resume with a larger batch may find less than a full one left. That one is short, not lost.
                end = offset + (end - offset) // stride * stride if end - offset >= stride else end
            for block in range(offset, end, stride * _BATCHES_PER_LOOKUP):
                block_end = min(block + stride * _BATCHES_PER_LOOKUP, end)
                indices = order.indices(seed, epoch, np.arange(block, block_end, dtype=np.int64))
                for first in range(block, block_end, stride):
                    after = min(first + stride, end)
                    mine = range(first + rank, after, world_size)
                    keys = [(int(indices[at - block]), generators.derive(seed, epoch, at)) for at in mine or [first]]
                    position = Position(epoch + 1) if after == end else Position(epoch, after)
                    yield keys, (position, bool(mine), after == end)
            offset = 0


class _Reader(Dataset[Any]):
    """Reads a whole batch of a map-style dataset."""

    def __init__(self, order: Order, collate: Callable[[list[Any]], Any]) -> None:
        self._order, self._collate = order, collate

    def __getitem__(self, keys: list[tuple[int, int]]) -> Any:
        samples = []
        for index, seed in keys:
            generators.seed_all(seed)
            samples.append(self._order.fetch(index))
        return self._collate(samples)

    def in_process(self, keys: list[tuple[int, int]]) -> Any:
        with _like_a_worker():
            return self[keys]


class _Stream(IterableDataset[Any]):
    """One epoch of an iterable dataset, in batches, each with the position after it."""

    def __init__(self, loader: Loader, start: Position, seed: int) -> None:
        self._loader, self._start, self._seed = loader, start, seed

    def __iter__(self) -> Iterator[tuple[Any, Position]]:
        loader, (epoch, offset, state, ended) = self._loader, self._start
        if ended:
            return
        samples, held = self._samples(), None
        # Without a state, the batches before the offset are read again and dropped.
        for number in itertools.count(0 if state is None else offset):
            with _like_a_worker():
                generators.seed_all(generators.derive(self._seed, epoch, number))
                chunk = list(itertools.islice(samples, loader.batch_size))
                if len(chunk) < (loader.batch_size if loader.drop_last else 1):
                    break
                if number < offset:
                    continue
                # A short batch has run the dataset to its end, so the state is already that of the next epoch.
                position = Position(epoch, number + 1, own_state(loader.dataset), len(chunk) < loader.batch_size)
                batch = loader._collate(chunk)
            if held is not None:
                yield held
            held = batch, position
        if held is not None:
            yield held[0], held[1]._replace(state=own_state(loader.dataset), ended=True)

    def _samples(self) -> Iterator[Any]:
        dataset, (epoch, offset, state, _) = self._loader.dataset, self._start
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        empty = True
        for sample in dataset:
            empty = False
            yield sample
        # The state at the end of an epoch means "start again" to some datasets, and "nothing is left" to others.
        if empty and offset == 0 and state is not None:
            yield from dataset


def own_state(data: Any) -> Any:
    """A copy of the data's state, or None if it keeps none."""
    return copy.deepcopy(data.state_dict()) if has_state(data) else None


def has_state(data: Any) -> bool:
    """Whether the data can save and restore its position."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


@contextmanager
def _like_a_worker() -> Iterator[None]:
    """A worker has its own generators, and one thread: large sums round differently on more."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with generators.forked():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _in_workers(dataset: Dataset[Any], keys: Any, count: int, pin: bool) -> Iterator[Any]:
    # A DataLoader draws a seed as it starts, from the global generator unless it has its own.
    options: dict[str, Any] = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
    return workers.start(DataLoader(dataset, sampler=keys, num_workers=count, pin_memory=pin, **options))


def _unchanged(batch: Any) -> Any:
    return batch


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
