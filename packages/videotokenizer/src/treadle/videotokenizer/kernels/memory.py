"""Memory for the tuned kernels. On a CPU, touching fresh pages costs more than most of what is done with them."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Buffer = NDArray[np.float32]
P = ParamSpec("P")

_MAX_SCRATCH_VALUES = 36 * 512 * 512  # Cosmos's widest kernel: 38 MB.
_SCRATCH = threading.local()
_THREAD = threading.local()


def fresh(*shape: int) -> Tensor:
    """Allocate a float32 tensor through NumPy, whose huge pages make the first touch five times as fast."""
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def empty(*shape: int, lasting: bool = False) -> Tensor:
    """Allocate a float32 tensor, in the memory of an earlier one that is no longer used if there is any.

    Args:
        lasting: The tensor outlives the pass, as a stream's past frames do. It then takes no more than it needs.
    """
    return torch.from_numpy(_pool().lend(math.prod(shape), lasting).reshape(shape))


@contextmanager
def keeping_spares() -> Iterator[object]:
    """Keep this thread's spare memory from one call of a network to the next, for a job of many calls."""
    pool = _pool()  # The name keeps it alive.
    yield pool


def also_in_graphs(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Let a function that fills `empty` with a result shaped as its first argument do so under `torch.compile` too.

    It becomes one operation of the graph. The compiler's own buffers would be fresh pages at every call.
    """
    operation = torch.library.custom_op(f"treadle::{function.__name__.strip('_')}", function, mutates_args=())
    operation.register_fake(lambda x, *_: x.new_empty(x.shape))

    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        y: Tensor = (operation if torch.compiler.is_compiling() else function)(*args, **kwargs)
        return y

    return call


def scratch(name: str, *shape: int) -> Tensor:
    """Return a buffer that this thread reuses under this name."""
    buffers, size = vars(_SCRATCH), math.prod(shape)
    if size > _MAX_SCRATCH_VALUES:
        return empty(*shape)
    if len(buffers.get(name, ())) < size:
        buffers[name] = np.empty(size, dtype=np.float32)
    return torch.from_numpy(buffers[name][:size]).view(shape)


class _Pool:
    """Spare buffers. Only the tensors on loan refer to the pool, so it is gone when a network's last activation is."""

    def __init__(self) -> None:
        self._spare: dict[bool, list[Buffer]] = {False: [], True: []}  # By whether they serve lasting tensors.

    def lend(self, size: int, lasting: bool) -> Buffer:
        buffer = self._take(size, lasting)
        # Views of a plain slice would refer to `buffer`, and so would not keep the loan alive.
        loan: Buffer = np.frombuffer(buffer.data, np.float32, size)
        weakref.finalize(loan, self._take_back, buffer, lasting)
        return loan

    def _take(self, size: int, lasting: bool) -> Buffer:
        spare = self._spare[lasting]
        sizes = [len(buffer) for buffer in spare]
        if fitting := [each for each in sizes if (each == size if lasting else each >= size)]:
            return spare.pop(sizes.index(min(fitting)))
        released = 0
        while spare and (released < size or not lasting):  # So the pool grows only when all of it is in use.
            released += len(spare.pop(0))
        return np.empty(size, dtype=np.float32)

    def _take_back(self, buffer: Buffer, lasting: bool) -> None:
        self._spare[lasting].append(buffer)


def _pool() -> _Pool:
    pool: _Pool | None = _THREAD.pool() if hasattr(_THREAD, "pool") else None
    if pool is None:
        pool = _Pool()
        _THREAD.pool = weakref.ref(pool)
    return pool
