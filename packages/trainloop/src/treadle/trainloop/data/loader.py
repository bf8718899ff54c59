"""A data loader whose order and randomness depend on the seed and the position alone."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from treadle.trainloop.checks import check_count
from treadle.trainloop.data.bad_samples import counted, without_count
from treadle.trainloop.data.batch import Batches, LoadedBatch, Position
from treadle.trainloop.data.iterables import StreamEpoch, StreamStarts
from treadle.trainloop.data.lengths import collate_unpadded, warn_if_over_budget
from treadle.trainloop.data.order.batches import BatchesOfOneSize, PlannedBatch
from treadle.trainloop.data.order.by_length import BatchesByLength
from treadle.trainloop.data.order.samples import SampleOrder
from treadle.trainloop.data.order.shard_plan import ShardPlan
from treadle.trainloop.data.reading import BatchReader, BatchRequest
from treadle.trainloop.data.workers import read_in_workers, readable_errors
from treadle.trainloop.distributed.ranks import DataParallel, data_parallel_over_all_ranks
from treadle.trainloop.resume import generators

_MAX_WORKERS = 1024

Batching = BatchesOfOneSize | BatchesByLength


class Loader:
    """Reads a dataset in batches, divides the batches among the ranks, and can resume at any position.

    Use it in place of torch's `DataLoader`. It needs no `DistributedSampler`. Before it reads a sample of a map-style
    dataset, it seeds Python's, NumPy's and torch's global generators from the seed, the epoch and the sample's
    position. Random augmentations therefore do not depend on the number of workers or ranks.

    An iterable dataset is not divided: it must yield this rank's own samples. It resumes through its `state_dict` and
    `load_state_dict`, and at most one worker reads it, so that its order does not depend on `workers`.

    If the dataset has a `set_epoch` method, or wraps a dataset that has one, the method is called for each epoch. If it
    has a `fingerprint` attribute, a string that changes whenever its samples do, `Trainer` refuses to resume on a
    dataset with another fingerprint.

    Args:
        dataset: A map-style dataset, which is anything with `len` and indexing, such as `Shards`, `Packed` or `Mix`. An
            iterable of samples works too.
        batch_size: The number of samples in a batch, on each rank. With `max_tokens`, a value above 1 is an upper
            limit.
        shuffle: Read the samples in a new random order in each epoch. It needs a map-style dataset.
        workers: The number of worker processes on each rank. With 0, the training process reads the samples itself.
        collate_fn: Turns a list of samples into a batch. The default is torch's `default_collate`.
        weights: A sampling weight for each sample. An epoch then has `len(dataset)` samples, drawn with replacement.
        drop_last: Leave out the last samples of an epoch if they do not fill a batch on every rank.
        seed: The seed of the order and of the augmentations. The default is the trainer's seed, or 0 without a trainer.
        lengths: The length of each sample in tokens, for `max_tokens`. For a `Mix`, give one sequence of lengths for
            each of its datasets.
        max_tokens: The most tokens in a batch on each rank, counted as its samples × its longest length. With
            `shuffle`, samples of similar length are batched together. Without `shuffle`, the samples keep their order.
        max_bad_samples: How many samples in an epoch, over all ranks, may fail to decode. Each is logged and left out
            of its batch, and one more raises an error.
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
        lengths: Any = None,
        max_tokens: int | None = None,
        max_bad_samples: int = 0,
    ) -> None:
        check_count("batch_size", batch_size)
        check_count("workers", workers, 0, _MAX_WORKERS)
        check_count("max_bad_samples", max_bad_samples, 0)
        generators.check_seed(seed)
        if (lengths is None) != (max_tokens is None):
            raise ValueError("Batches by length need both lengths= and max_tokens=.")
        self.dataset, self.batch_size, self.workers = dataset, int(batch_size), int(workers)
        self.drop_last, self.seed = drop_last, seed
        self._collate = collate_fn or (default_collate if max_tokens is None else collate_unpadded)
        self._max_bad_samples = int(max_bad_samples)
        self._order: SampleOrder | None = None
        self._by_length: BatchesByLength | None = None
        indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if indexable and not isinstance(dataset, IterableDataset):
            self._order = SampleOrder(dataset, shuffle, weights)
            if max_tokens is not None:
                check_count("max_tokens", max_tokens)
                most = self.batch_size if self.batch_size > 1 else None
                self._by_length = BatchesByLength(self._order, lengths, int(max_tokens), most, drop_last)
        elif not hasattr(dataset, "__iter__"):
            raise TypeError(f"A dataset needs __len__ and __getitem__, or __iter__; got {type(dataset).__name__}.")
        elif shuffle or weights is not None:
            raise ValueError("An iterable dataset sets its own order, so it takes neither shuffle nor weights.")
        elif max_tokens is not None or max_bad_samples:
            raise ValueError("max_tokens and max_bad_samples need a dataset that can be indexed, such as Shards.")
        self._position = Position()
        if (batching := batching_of(self)) is not None:
            _plan_shards(batching, 1, self.workers)  # Refuses too small a cache now, not at the first validation.

    def __len__(self) -> int:
        """Return the number of batches in an epoch on each rank. With `max_tokens`, it varies a little by epoch.

        Raises:
            TypeError: If the dataset is iterable and not map-style.
        """
        if (batching := batching_of(self)) is None:
            raise TypeError("A Loader over an iterable dataset has no length.")
        return batching.count(self.seed or 0, self._position.epoch, data_parallel_over_all_ranks().size)

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's remaining batches of the current epoch, for a hand-written loop.

        The next iteration reads the next epoch. Without `drop_last`, some ranks may get one batch fewer than others.
        """
        if self._position.ended:
            self._position = Position(self._position.epoch + 1, 0, self._position.state)
        epoch, data_parallel = self._position.epoch, data_parallel_over_all_ranks()
        batches = load_batches(self, self._position, 1, self.seed or 0, data_parallel)
        batches = count_bad_samples(self, batches, self._position, of_all_ranks=list)
        with closing(batches), readable_errors():
            for batch in batches:
                self._position = batch.position
                # A rank whose samples were all bad must still make the step that the others make.
                if not batch.is_padding or (batch.bad_samples and data_parallel.size > 1):
                    yield batch.data
        self._position = Position(epoch + 1, 0, self._position.state)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, for a hand-written loop to checkpoint.

        `Trainer` saves the position itself, and does not use this method.
        """
        # Each rank has a count of its own there, and this state must be the same on all.
        has_own_count = self._max_bad_samples and data_parallel_over_all_ranks().size > 1
        return (without_count(self._position) if has_own_count else self._position).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position that `state_dict` returned. The next iteration continues from there."""
        self._position = Position.from_dict(state)

    @property
    def per_rank(self) -> bool:
        """Whether a checkpointer must save `state_dict` for each rank. It is True for an iterable dataset."""
        return self._order is None

    @cached_property
    def _stream_starts(self) -> StreamStarts:
        return StreamStarts(self.dataset)


def stream_starts(data: Any) -> StreamStarts:
    """Return the starts of the streams in any data. A `Loader` remembers them from before it was first read."""
    return data._stream_starts if isinstance(data, Loader) else StreamStarts(data)


def batching_of(data: Any) -> Batching | None:
    """Return how the data is cut into batches, if it is a `Loader` over a map-style dataset."""
    if not isinstance(data, Loader) or data._order is None:
        return None
    return data._by_length or BatchesOfOneSize(data._order, data.batch_size, data.drop_last)


def _plan_shards(batching: Batching, ranks: int, workers: int, accumulate: int = 1) -> ShardPlan:
    # Ranks wait for each other once a step, so one may be a step's batches ahead of another. Each worker reads two
    # batches ahead, and keeps the shards of the last one that it read. A GPU is sent one more batch ahead.
    batches_apart = accumulate + 3 * workers + 1
    return ShardPlan(batching.order, batching.span(ranks), batching.span(ranks * batches_apart))


def load_batches(
    loader: Loader,
    start: Position,
    epochs: int | None,
    seed: int,
    data_parallel: DataParallel,
    pin: bool = False,
    accumulate: int = 1,
) -> Batches:
    """Return this rank's batches from `start` on.

    A map-style dataset is read for `epochs` epochs, or for ever, by one set of workers. An iterable one is read to the
    end of its epoch.
    """
    if (batching := batching_of(loader)) is None:
        return _load_stream(loader, start, seed, data_parallel, pin)
    return _load_indexed(loader, batching, start, epochs, seed, data_parallel, pin, accumulate)


def count_bad_samples(
    loader: Loader, batches: Batches, start: Position, of_all_ranks: Callable[[Sequence[str]], Sequence[str]]
) -> Batches:
    """Hold the batches to the loader's limit. `of_all_ranks` adds the other ranks' bad samples to this one's."""
    return counted(batches, start, loader._max_bad_samples, of_all_ranks) if loader._max_bad_samples else batches


def _load_stream(loader: Loader, start: Position, seed: int, data_parallel: DataParallel, pin: bool) -> Batches:
    stream_starts(loader)
    seed = generators.derive_seed(seed, "stream", data_parallel.rank)
    stream = StreamEpoch(loader.dataset, loader.batch_size, loader.drop_last, loader._collate, start, seed)
    for (data, samples), position in read_in_workers(stream, None, 1, pin) if loader.workers else stream:
        yield LoadedBatch(data, position, samples=samples)


def _load_indexed(
    loader: Loader,
    batching: Batching,
    start: Position,
    epochs: int | None,
    seed: int,
    data_parallel: DataParallel,
    pin: bool,
    accumulate: int,
) -> Batches:
    def planned() -> Iterator[PlannedBatch]:
        for epoch in itertools.islice(itertools.count(start.epoch), epochs):
            yield from batching.rest_of_epoch(start if epoch == start.epoch else Position(epoch), seed, data_parallel)

    plan = _plan_shards(batching, data_parallel.size, loader.workers, accumulate)
    last_epoch = math.inf if epochs is None else start.epoch + epochs - 1
    reader = BatchReader(loader.dataset, batching.order, plan.shards, loader._collate, seed, loader._max_bad_samples)
    batches, to_read = itertools.tee(planned())  # The workers read ahead, so they get a copy.
    requests = (
        BatchRequest(batch.epoch, batch.indices, batch.positions, plan.expected(batch, seed, last_epoch))
        for batch in to_read
    )
    read = read_in_workers(reader, requests, loader.workers, pin) if loader.workers else map(reader.read_here, requests)
    with ExitStack() as on_exit:
        for shards in plan.shards:
            shards.close()  # What this process has read before would keep its room in the cache.
            on_exit.callback(shards.close)
        for (data, samples, bad), batch in zip(read, batches, strict=True):
            good = [index for at, index in enumerate(batch.indices) if at not in bad] if bad else batch.indices
            if loader._by_length is not None:
                warn_if_over_budget(data, loader._by_length.max_tokens)
            reasons = () if batch.is_padding else list(bad.values())  # Another rank has the sample that this pads with.
            yield LoadedBatch(data, batch.after, batch.is_padding or not good, batch.ends_epoch, samples, good, reasons)
