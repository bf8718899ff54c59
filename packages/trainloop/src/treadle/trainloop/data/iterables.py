"""Reading one epoch, from any position on, of data that has an order of its own: an iterable dataset, or batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler, default_collate

from treadle.trainloop.data import workers
from treadle.trainloop.data.batch import Batches, LoadedBatch, Position, map_tensors
from treadle.trainloop.data.counting import collate_and_count
from treadle.trainloop.data.nesting import EpochSetter, parts
from treadle.trainloop.resume import generators


@dataclass
class StreamEpoch(IterableDataset[Any]):
    """The rest of an iterable dataset's epoch. It yields each batch with its count, and the position after it."""

    dataset: Any
    batch_size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    start: Position
    seed: int

    def __iter__(self) -> Iterator[tuple[tuple[Any, int], Position]]:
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
                batch = collate_and_count(self.collate, chunk)
            if held is not None:
                yield held
            held = batch, position
        if held is not None:
            yield held[0], held[1]._replace(state=copy_state(self.dataset), ended=True)

    def _samples(self) -> Iterator[Any]:
        dataset, (epoch, offset, state, _) = self.dataset, self.start
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        EpochSetter(dataset).set(epoch)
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


class BatchSource:
    """An iterable that makes its own batches, such as a `DataLoader`."""

    def __init__(self, data: Any) -> None:
        self._data, self._epochs = data, EpochSetter(data)
        # Only a collate function sees how many samples go into a batch. The user's own loader is left as it is.
        is_plain_loader = type(data).__iter__ is DataLoader.__iter__ and not has_state(data)
        self._counts = is_plain_loader and data.batch_sampler is not None and data.collate_fn is not default_collate
        self._counting_copy = copy.copy(data) if self._counts else None

    def epoch(self, start: Position, seed: int) -> Batches:
        """Yield the batches from `start` on. Data that has no `state_dict` is read again up to there."""
        epoch, offset, state, ended = start
        if ended and state is None:  # Data with a state is left to end the epoch itself, as it would have.
            return
        with generators.forked(seed=seed):
            batches = self._start(epoch, state)
        for number in itertools.count(0 if state is None else offset):
            with generators.forked(seed=generators.derive_seed(seed, number)):
                self._epochs.set(epoch)
                try:
                    batch, samples = next(batches) if self._counts else (next(batches), None)
                except StopIteration:
                    return
            if number >= offset:
                yield LoadedBatch(batch, Position(epoch, number + 1, copy_state(self._data)), samples=samples)

    def _start(self, epoch: int, state: Any) -> Iterator[Any]:
        data, is_first = self._data, self._epochs.epoch is None
        if self._counting_copy is not None:
            data = self._counting_copy
            data.collate_fn = partial(collate_and_count, self._data.collate_fn)
        if isinstance(data, DataLoader) and data.persistent_workers:
            # Workers have copies of the dataset and the collate function, so only new ones see a change to either.
            has_new_epoch = epoch != self._epochs.epoch and EpochSetter(data.dataset).listeners
            if has_new_epoch or (is_first and self._counts):
                data._iterator = None
        self._epochs.set(epoch)
        if state is not None:
            data.load_state_dict(state)
        return workers.start(data)


class StreamStarts:
    """Where each stream inside some data stood when this was made, so that every validation can start there."""

    def __init__(self, data: Any) -> None:
        self._streams: list[Any] = []
        self._starts: list[Any] = []
        for stream in streams_in(data):
            with suppress(AttributeError):  # A stream that has no position until it is read sets one each time.
                self._starts.append(_position_of(stream))
                self._streams.append(stream)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Take the streams to their starts, and afterwards leave them as they were found."""
        found = [_position_of(stream) for stream in self._streams]
        self._load(copy.deepcopy(self._starts))
        try:
            yield
        finally:
            self._load(found)

    def _load(self, states: Sequence[Any]) -> None:
        for stream, state in zip(self._streams, states, strict=True):
            stream.load_state_dict(state)


def streams_in(data: Any) -> list[Any]:
    """Return the parts of the data that keep a position. Torch's loaders and samplers start again by themselves."""
    iterables = (part for part in parts(data).values() if hasattr(part, "__iter__") and has_state(part))
    return [part for part in iterables if not isinstance(part, DataLoader | Sampler)]


def _position_of(stream: Any) -> Any:
    # The state of a Hugging Face stream is where any reader last stopped. Loading None takes it to its start.
    return None if hasattr(stream, "_starting_state_dict") else copy_state(stream)


def has_state(data: Any) -> bool:
    """Tell whether a dataset or a loader can save and restore its position."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def copy_state(data: Any) -> Any:
    """Return a copy of the state of a dataset or a loader, or None if it keeps none."""
    return copy.deepcopy(data.state_dict()) if has_state(data) else None
