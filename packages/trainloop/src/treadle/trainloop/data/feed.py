"""`Feed`: any kind of data as one stream of batches on the device, with equally many on every rank."""

import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import closing, suppress
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from treadle.trainloop.data.batch import Batches, LoadedBatch, Position
from treadle.trainloop.data.device import to_device
from treadle.trainloop.data.iterables import BatchSource, has_state, list_epoch, streams_in
from treadle.trainloop.data.lengths import hash_of
from treadle.trainloop.data.loader import Loader, batching_of, count_bad_samples, load_batches, stream_starts
from treadle.trainloop.data.nesting import fingerprints, inferred_fingerprints, parts
from treadle.trainloop.data.order.by_length import BatchesByLength
from treadle.trainloop.data.sharing import compared_between_ranks, padded, sharers_setting
from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.resume import generators, names


class Feed:
    """The data that was given to `fit`, `validate` or `predict`, as the trainer reads it.

    A `Loader` over a map-style dataset is divided among the ranks, and its position means the same for any number of
    them. Any other data is taken to be this rank's own share.
    """

    def __init__(self, data: Iterable[Any], ranks: Ranks, seed: int) -> None:
        if isinstance(data, Tensor) or (isinstance(data, Dataset) and not isinstance(data, IterableDataset)):
            raise TypeError(f"Expected batches but got a {type(data).__name__}. Pass Loader(dataset, batch_size=...).")
        if not isinstance(data, Iterable):
            raise TypeError(f"Expected a Loader or another iterable of batches, not {type(data).__name__}.")
        self._data: Any = data
        self._ranks = ranks
        self._seed = data.seed if isinstance(data, Loader) and data.seed is not None else seed
        self._batching = batching_of(data)
        self._order = None if self._batching is None else self._batching.order
        self.batch_size: int | None = getattr(data, "batch_size", None)
        self._source = BatchSource(data)
        self._has_been_read = False

    def batches_per_epoch(self) -> int | None:
        """Return the number of batches on the rank that has most, or None if it is not known or varies by epoch."""
        if isinstance(self._batching, BatchesByLength):
            return None
        if self._batching is not None:
            return self._batching.count(self._seed, 0, self._ranks.data_parallel.size)
        length = -1
        with suppress(TypeError):
            length = len(self._data) if isinstance(self._data, Sized) else -1
        most, unknown = self._ranks.maximum([length, length < 0])
        return None if unknown else most

    def position_after(self, epoch: int, batches: int) -> Position:
        """Return the position once each rank has read that many `batches` of an epoch."""
        samples_per_batch = 1 if self._order is None else self._data.batch_size * self._ranks.data_parallel.size
        return Position(epoch, batches * samples_per_batch)

    def indices_of(self, batch: LoadedBatch) -> list[int | tuple[int, int]] | None:
        """Return where each sample of a batch is in the dataset, or None if that is no map-style `Loader`'s."""
        if self._order is None or batch.indices is None:
            return None
        return [self._order.locate(index) for index in batch.indices]

    def settings(self) -> dict[str, Any]:
        """Return the settings that must stay the same for a position to keep its meaning."""
        identity = self._ranks.broadcast(fingerprints(self._data))  # A checkpoint holds the settings of rank 0.
        if self._order is not None:
            kind = {names.DATA_KIND: names.MAP_STYLE_LOADER, names.DATA_SEED: self._seed}
            if isinstance(self._batching, BatchesByLength):
                kind[names.SAMPLE_LENGTHS] = hash_of(self._batching.lengths)
            return kind | self._order.settings() | identity
        return identity | {
            names.DATA_KIND: names.ITERABLE_LOADER if isinstance(self._data, Loader) else names.OTHER_ITERABLE,
            names.DATA_SEED: self._seed,
            names.DATA_LENGTH: self.batches_per_epoch(),
            names.BATCH_SIZE: self.batch_size,
            names.NUMBER_OF_RANKS: self._ranks.data_parallel.size,
            **sharers_setting(self._ranks.data_parallel),
        }

    def free_settings(self) -> dict[str, Any]:
        """Return the settings that a resume may change, with a warning."""
        budget = {names.MAX_TOKENS: self._batching.max_tokens} if isinstance(self._batching, BatchesByLength) else {}
        sharers = sharers_setting(self._ranks.data_parallel)
        return {names.BATCH_SIZE: self.batch_size, **budget, **sharers, **inferred_fingerprints(self._data)}

    def shares_a_stream_with(self, other: "Feed") -> bool:
        """Tell whether reading one of the two would move the other's position."""
        if getattr(self._data, "workers", 0) or getattr(self._data, "num_workers", 0):
            return False  # A worker reads its own copy.
        ours, theirs = (
            {id(each) for each in streams_in(feed._data) if not isinstance(each, Loader)} for feed in (self, other)
        )
        return bool(ours & theirs)

    def resume_warning(self) -> str | None:
        """Return what may keep a resume on this data from being exact, or None if nothing does."""
        data, name = self._data, type(self._data).__name__
        if isinstance(data, Loader):
            if self._order is not None or has_state(data.dataset):
                return None
            return "The dataset has no state_dict, so a resume reads its epoch again, and needs it to repeat itself."
        if has_state(data):
            if not getattr(data, "num_workers", 0):
                return None
            return (
                f"The {name} resumes in order, but what its workers draw at random will differ. Loader restores that."
            )
        if isinstance(data, Sequence):
            return (
                f"A {name} of batches is neither shuffled nor shared out among ranks, and resumes exactly only if it "
                "is built the same each time. Loader has none of these limits."
            )
        return (
            f"A {name} has no position to save, so a resume reads its epoch again up to that point. That is exact only "
            "if it draws from the global generators and has no persistent workers. On several ranks, it must divide "
            "the samples among them itself. Loader has none of these limits."
        )

    def first_epoch(self) -> Batches:
        """Return the batches of the first epoch, for validation and prediction."""
        samplers: list[Any] = [part for part in parts(self._data).values() if isinstance(part, DistributedSampler)]
        if any(sampler.total_size != len(sampler.dataset) for sampler in samplers):
            warnings.warn(
                "DistributedSampler repeats or drops samples to even out the ranks, which biases the result. "
                "Loader counts each sample once.",
                stacklevel=2,
            )
        if self._has_been_read and isinstance(self._data, Iterator) and not has_state(self._data):
            warnings.warn(
                "The validation data is an iterator, so each validation goes on where the last one stopped, and their "
                "scores are of different samples. Pass a Loader, a list or another iterable that starts again.",
                stacklevel=2,
            )
        self._has_been_read = True
        if self._order is not None:
            return self._shared_out(Position(), epochs=1)
        return to_device(self._own_first_epoch(), self._ranks.device)

    def from_position(self, start: Position, epochs: int | None, accumulate: int) -> Batches:
        """Return the batches from `start` on, epoch after epoch, for training.

        No more than `epochs` will be read, `accumulate` batches at a time. Shards are fetched ahead to suit that.
        """
        if self._order is not None:
            return self._shared_out(start, epochs, accumulate)
        batches = self._own_epochs(start)
        if self._ranks.world_size > 1:
            batches = compared_between_ranks(batches, self._ranks)
        return to_device(batches, self._ranks.device)

    def _shared_out(self, start: Position, epochs: int | None, accumulate: int = 1) -> Batches:
        """Return this rank's part of a map-style `Loader`, on the device."""
        batches = to_device(self._load(start, epochs, accumulate), self._ranks.device)
        # Counting comes last. `to_device` reads ahead and holds an error back, so a rank would miss this collective.
        return count_bad_samples(self._data, batches, start, self._of_all_ranks)

    def _load(self, start: Position, epochs: int | None, accumulate: int = 1) -> Batches:
        pin = self._ranks.device.type == "cuda"
        return load_batches(self._data, start, epochs, self._seed, self._ranks.data_parallel, pin, accumulate)

    def _of_all_ranks(self, bad_samples: Sequence[str]) -> Sequence[str]:
        """Return every rank's bad samples. Most batches have none, which the smallest message tells."""
        if not self._ranks.maximum([len(bad_samples)])[0]:
            return ()
        by_rank = self._ranks.gather((self._ranks.data_parallel.rank, bad_samples))
        by_share = dict(by_rank)
        for share, reasons in by_rank:
            if len(reasons) != len(by_share[share]):
                only = max(reasons, by_share[share], key=len)[0]
                raise RuntimeError(f"Ranks that must have the same batch have not skipped the same samples. {only}")
        return [reason for reasons in by_share.values() for reason in reasons]

    def _own_first_epoch(self) -> Batches:
        with stream_starts(self._data).rewound():
            yield from self._own_epoch(Position())

    def _own_epochs(self, start: Position) -> Batches:
        """Yield this rank's own share, epoch after epoch, and mark the last batch of each."""
        while True:
            # Only an epoch's end tells which batch was its last, so each is held until the next has come.
            held = None
            with closing(self._own_epoch(start)) as batches:
                for batch in batches:
                    if held is not None:
                        yield held
                    held = batch
            if held is not None:
                held.ends_epoch = True
                start = held.position = held.position._replace(ended=True)
                yield held
            elif not start.ended and not self._ranks.maximum([start.offset])[0]:
                raise ValueError(
                    f"The training data gave no batches in epoch {start.epoch}. It is empty, or is an iterator, "
                    "which can be read only once."
                )
            start = Position(start.epoch + 1, 0, start.state if isinstance(self._data, Loader) else None)

    def _own_epoch(self, start: Position) -> Batches:
        """Return the rest of one epoch of this rank's own share."""
        data_parallel = self._ranks.data_parallel
        if isinstance(self._data, Loader):
            batches = self._load(start, epochs=1)
        elif isinstance(self._data, list | tuple):
            batches = list_epoch(self._data, start)
        else:
            seed = generators.derive_seed(self._seed, "foreign", data_parallel.rank, start.epoch)
            batches = self._source.epoch(start, seed)
        return batches if self._ranks.world_size == 1 else padded(batches, start, self._ranks)
