"""Reading one epoch, from any position on, of data that has an order of its own: an iterable dataset, or batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from treadle.trainloop.data import workers
from treadle.trainloop.data.batch import Batches, LoadedBatch, Position, map_tensors
from treadle.trainloop.resume import generators


@dataclass
class StreamEpoch(IterableDataset[Any]):
    """The rest of one epoch of an iterable dataset, from `start` on. It yields each batch and the position after it."""

    dataset: Any
    batch_size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    start: Position
    seed: int

    def __iter__(self) -> Iterator[tuple[Any, Position]]:
        epoch, offset, state, ended = self.start
        if ended:
            return
        # Each batch is held until the next has been read, since only then is it known not to be the last.
        samples, held = self._samples(), None
        # Without a state, the batches before the offset are read again and dropped.
        for number in itertools.count(0 if state is None else offset):
            with workers.like_a_worker():
                generators.seed_all(generators.derive_seed(self.seed, epoch, number))
                chunk = list(itertools.islice(samples, self.batch_size))
                if len(chunk) < (self.batch_size if self.drop_last else 1):
                    break
                if number < offset:
                    continue
                # A short batch has run the dataset to its end, so the state is already that of the next epoch.
                position = Position(epoch, number + 1, copy_state(self.dataset), len(chunk) < self.batch_size)
                batch = self.collate(chunk)
            if held is not None:
                yield held
            held = batch, position
        if held is not None:
            yield held[0], held[1]._replace(state=copy_state(self.dataset), ended=True)

    def _samples(self) -> Iterator[Any]:
        dataset, (epoch, offset, state, _) = self.dataset, self.start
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


def list_epoch(batches: Sequence[Any], start: Position) -> Batches:
    """Yield the batches of a list from `start` on."""
    for index in range(start.offset, len(batches)):
        # Each epoch hands out the same batch. Its containers are copied, or what a callback adds to it would pile up.
        batch = batches[index]
        data = batch if type(batch) is tuple else map_tensors(lambda item: item, batch)
        yield LoadedBatch(data, Position(start.epoch, index + 1))


def iterable_epoch(data: Any, start: Position, seed: int) -> Batches:
    """Yield the batches of an iterable from `start` on. One that has no `state_dict` is read again up to there."""
    epoch, offset, state, ended = start
    if ended and state is None:  # Data with a state is left to end the epoch itself, as it would have.
        return
    with generators.forked(seed=seed):
        parts: Any = (data.sampler, data.batch_sampler, data.dataset) if isinstance(data, DataLoader) else (data,)
        for part in parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if state is not None:
            data.load_state_dict(state)
        batches = workers.start(data)
    for number in itertools.count(0 if state is None else offset):
        with generators.forked(seed=generators.derive_seed(seed, number)):
            try:
                batch = next(batches)
            except StopIteration:
                return
        if number >= offset:
            yield LoadedBatch(batch, Position(epoch, number + 1, copy_state(data)))


def has_state(data: Any) -> bool:
    """Tell whether a dataset or a loader can save and restore its position."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def copy_state(data: Any) -> Any:
    """Return a copy of the state of a dataset or a loader, or None if it keeps none."""
    return copy.deepcopy(data.state_dict()) if has_state(data) else None
