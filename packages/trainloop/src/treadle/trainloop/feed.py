"""Turns any kind of data into one stream of batches: on the device, in step on all ranks, each with its position."""

import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from treadle.trainloop import generators, workers
from treadle.trainloop.batches import map_tensors
from treadle.trainloop.loader import Draw, Loader, Position, has_state, own_state
from treadle.trainloop.ranks import Ranks

Draws = Generator[Draw, None, None]


class Feed:
    """A `Loader` over a map-style dataset is shared out among the ranks. Anything else is this rank's own share.

    Attributes:
        shared: Whether it is the former, so that a position means the same for any number of ranks.
    """

    def __init__(self, data: Iterable[Any], ranks: Ranks, seed: int) -> None:
        if isinstance(data, Tensor) or (isinstance(data, Dataset) and not isinstance(data, IterableDataset)):
            raise TypeError(f"Expected batches but got a {type(data).__name__}. Pass Loader(dataset, batch_size=...).")
        if not isinstance(data, Iterable):
            raise TypeError(f"Expected a Loader or another iterable of batches, not {type(data).__name__}.")
        self._data: Any = data
        self._ranks = ranks
        self._seed = data.seed if isinstance(data, Loader) and data.seed is not None else seed
        self.shared = isinstance(data, Loader) and not data.per_rank
        self.batch_size: int | None = getattr(data, "batch_size", None)
        self._first = Position(state=own_state(data.dataset) if isinstance(data, Loader) and data.per_rank else None)

    def batches_per_epoch(self) -> int | None:
        """On the rank that has most, if all know theirs."""
        length = -1
        with suppress(TypeError):
            length = len(self._data) if isinstance(self._data, Sized) else -1
        most, unknown = self._ranks.maximum([length, length < 0])
        return None if unknown else most

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a position to keep its meaning."""
        data = self._data
        settings = {"data seed": self._seed}
        if self.shared:
            return {"data kind": "Loader", **settings, **data._order.settings()}
        kind = "Loader over an iterable" if isinstance(data, Loader) else "iterable of batches"
        sizes = {"data length": self.batches_per_epoch(), "batch size": self.batch_size}
        return {"data kind": kind, **settings, **sizes, "number of ranks": self._ranks.world_size}

    def caveat(self) -> str | None:
        """What an exact resume cannot promise for this data."""
        data, name = self._data, type(self._data).__name__
        if isinstance(data, Loader):
            if self.shared or has_state(data.dataset):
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
            "if it draws from the global generators and has no persistent workers. It is not shared out among ranks. "
            "Loader has none of these limits."
        )

    def one_pass(self) -> Draws:
        """The first epoch, for validation."""
        sampler = getattr(self._data, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.total_size != len(sampler.dataset):  # type: ignore[arg-type]
            warnings.warn(
                "DistributedSampler repeats or drops samples to even out the ranks, which biases the result. "
                "Loader counts each sample once.",
                stacklevel=2,
            )
        return self._on_device(self._shared(self._first, 1) if self.shared else self._own_epoch(self._first))

    def from_position(self, start: Position) -> Draws:
        """Epoch after epoch, with each one's last batch marked."""
        return self._on_device(self._shared(start, None) if self.shared else self._own_epochs(start))

    def _shared(self, start: Position, epochs: int | None) -> Draws:
        draws: Draws = self._data._draws(start, self._seed, epochs, pin=self._ranks.device.type == "cuda")
        return draws

    def _own_epochs(self, start: Position) -> Draws:
        while True:
            # Only an epoch's end tells which batch was its last, so each is held until the next has come.
            held = None
            with closing(self._own_epoch(start)) as draws:
                for draw in draws:
                    if held is not None:
                        yield held
                    held = draw
            if held is not None:
                held.last = True
                start = held.position = held.position._replace(ended=True)
                yield held
            elif not start.ended and not self._ranks.maximum([start.offset])[0]:
                raise ValueError(
                    f"The training data gave no batches in epoch {start.epoch}. It is empty, or is an iterator, "
                    "which can be read only once."
                )
            start = Position(start.epoch + 1, 0, start.state if isinstance(self._data, Loader) else None)

    def _own_epoch(self, start: Position) -> Draws:
        if isinstance(self._data, Loader):
            draws: Draws = self._data._draws(start, self._seed, 1, pin=self._ranks.device.type == "cuda")
        elif isinstance(self._data, list | tuple):
            epoch, batches = start.epoch, self._data
            draws = (Draw(_fresh(batches[at]), Position(epoch, at + 1)) for at in range(start.offset, len(batches)))
        else:
            draws = self._foreign_epoch(start)
        return draws if self._ranks.world_size == 1 else self._in_lockstep(draws, start)

    def _foreign_epoch(self, start: Position) -> Draws:
        data, (epoch, offset, state, ended) = self._data, start
        if ended and state is None:  # Data with a state is left to end the epoch itself, as it would have.
            return
        seed = generators.derive(self._seed, "foreign", self._ranks.rank, epoch)
        with generators.forked(seed=seed):
            parts: Any = (data.sampler, data.batch_sampler, data.dataset) if isinstance(data, DataLoader) else (data,)
            for part in parts:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            if state is not None:
                data.load_state_dict(state)
            batches = workers.start(data)
        for number in itertools.count(0 if state is None else offset):
            with generators.forked(seed=generators.derive(seed, number)):
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            if number >= offset:
                yield Draw(batch, Position(epoch, number + 1, own_state(data)))

    def _in_lockstep(self, draws: Draws, position: Position) -> Draws:
        """Go on until every rank has run out. Those that have are lent a batch, in case the model must be run."""
        ranks = self._ranks
        with closing(draws):
            for draw in itertools.chain(draws, itertools.repeat(None)):
                lender, any_out = ranks.maximum([-1 if draw is None else ranks.rank, draw is None])
                if lender < 0:
                    return
                if any_out:
                    lent = map_tensors(lambda item: item.to("cpu"), draw.batch) if draw is not None else None
                    lent = ranks.broadcast(lent, source=lender)
                    draw = draw or Draw(lent, position, real=False)
                assert draw is not None
                position = draw.position
                yield draw

    def _on_device(self, draws: Draws) -> Draws:
        device = self._ranks.device
        return draws if device.type == "cpu" else _moved(draws, device)


def _fresh(batch: Any) -> Any:
    """A list hands out the same batch in each epoch. What a callback puts into it must not pile up."""
    return batch if type(batch) is tuple else map_tensors(lambda item: item, batch)


def _moved(draws: Draws, device: torch.device) -> Draws:
    with closing(draws):
        if device.type == "cuda":
            yield from _copied_ahead(draws, device)
            return
        for draw in draws:
            draw.batch = map_tensors(lambda item: item.to(device), draw.batch)
            yield draw


def _copied_ahead(draws: Iterator[Draw], device: torch.device) -> Iterator[Draw]:
    """Copy each batch on a side stream while the one before it is being used."""
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(item: Any) -> Any:
        if not (isinstance(item, Tensor) and item.is_cpu and item.layout is torch.strided):
            return item.to(device)
        with torch.cuda.stream(side):
            moved = (item if item.is_pinned() else item.clone().pin_memory()).to(device, non_blocking=True)
        moved.record_stream(main)
        return moved

    held, failure = None, None
    try:
        for draw in draws:
            main.wait_stream(side)  # For the held batch only: the next one's copy is queued after this.
            draw.batch = map_tensors(copy, draw.batch)
            if held is not None:
                yield held
            held = draw
    except Exception as error:  # It belongs to the next batch, which the run may never ask for.
        failure = error
    if held is not None:
        main.wait_stream(side)
        yield held
    if failure is not None:
        raise failure
