"""The processes of a job, and exchanging small values with them."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from treadle.trainloop.checks import check_number
from treadle.trainloop.distributed.devices import choose_device
from treadle.trainloop.distributed.joining import control_group, join
from treadle.trainloop.distributed.launcher import has_joined, place_in_job

_MAX_TIMEOUT_S = 1e9  # Thirty years. Much more overflows the clocks of the backends.

T = TypeVar("T")


class DataParallel(NamedTuple):
    """This process's place among the ranks that train on different batches.

    Under DDP and FSDP those are all the ranks. Ranks that split one model's tensors between them share their batches,
    and so a data-parallel rank. Code that divides, seeds or sums over the data uses this, not `Ranks.rank`.
    """

    rank: int  # Which share of the data this process gets, from 0.
    size: int  # How many shares there are.
    # If several processes get each share: those that get the first. A checkpoint tells layouts apart by it.
    sharers: tuple[int, ...] | None = None


def data_parallel_over_all_ranks() -> DataParallel:
    """Return the layout in which each process has a share of the data of its own."""
    return DataParallel(dist.get_rank(), dist.get_world_size()) if has_joined() else DataParallel(0, 1)


class Ranks:
    """The processes of a job, with methods to exchange small values between them.

    The constructor joins the process group if torchrun or `srun` started this process. It uses an existing process
    group as it is. In a script that runs alone there is one rank, and the methods return at once.

    Every rank must call the same methods in the same order. They communicate over gloo, so they never wait for a GPU.

    Args:
        device: The device of this rank, as `choose_device` takes it. A GPU also becomes torch's current device.
        timeout_s: How many seconds a rank waits for the other ranks before it fails.

    Attributes:
        rank: This process's rank, from 0.
        world_size: The number of ranks.
        device: The device that was chosen.
    """

    def __init__(self, device: str | torch.device = "auto", *, timeout_s: float = 1800.0) -> None:
        check_number("timeout_s", timeout_s, 0.001, _MAX_TIMEOUT_S)
        self.device, self.timeout_s = choose_device(device), timeout_s
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        timeout = timedelta(seconds=timeout_s)
        if not has_joined() and place_in_job().world_size > 1:
            join(self.device, timeout)
        self.rank: int = dist.get_rank() if has_joined() else 0
        self.world_size: int = dist.get_world_size() if has_joined() else 1
        self.data_parallel = data_parallel_over_all_ranks()
        if self.world_size > 1:
            self._group = control_group(timeout)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0. Use it to print or write something only once."""
        return self.rank == 0

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self.maximum([0])

    def maximum(self, values: Sequence[int]) -> list[int]:
        """Return the elementwise maximum of `values` over all ranks. Every rank must give equally many integers."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        # Many steps do this. gloo's all-reduce goes twice round a ring of all ranks, on a thread that must be woken.
        # Here each round doubles the number of ranks that one has heard of.
        received, distance = torch.empty_like(tensor), 1
        while distance < self.world_size:
            sending = self._group.send([tensor], (self.rank + distance) % self.world_size, 0)
            self._group.recv([received], (self.rank - distance) % self.world_size, 0).wait()
            sending.wait()
            tensor, distance = torch.maximum(tensor, received), 2 * distance
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on every rank, in rank order. The value must be picklable."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, value: T, *, source: int = 0) -> T:
        """Return the `value` of rank `source` on every rank. The value must be picklable."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, source, self._group)
        return values[0]


def gather_on_main(ranks: Ranks, value: T) -> list[T]:
    """Return one value for each share of the data on rank 0, and nothing on the others. Every rank must call it."""
    if ranks.world_size == 1:
        return [value]
    own = ranks.data_parallel.rank, value
    values = [own] * ranks.world_size if ranks.is_main else None
    dist.gather_object(own, values, 0, ranks._group)
    return list(dict(values or ()).values())
