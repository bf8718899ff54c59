"""Reading data in worker processes, which outlast a preemption signal but never their parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from treadle.trainloop.resume import generators
from treadle.trainloop.resume.preemption import SIGNALS

_POLL_S = 0.5


def read_in_workers(dataset: Dataset[Any], keys: Iterable[Any] | None, count: int, pin: bool) -> Iterator[Any]:
    """Return the items of `dataset` at `keys`, in order, read by `count` workers. An iterable dataset has no keys."""
    # A DataLoader takes a seed from the global generator as it starts, unless it has a generator of its own.
    options: dict[str, Any] = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
    return start(DataLoader(dataset, sampler=keys, num_workers=count, pin_memory=pin, **options))


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Read here as a worker would: with generators of its own, and one thread, since sums round otherwise on more."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        with generators.forked():
            yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Return `iter(loader)`, and protect any workers that this starts.

    A scheduler signals every process of a job, and the step under way still needs its batches. So workers start
    with those signals blocked, and obey only their parent's SIGTERM.
    """
    if not (isinstance(loader, DataLoader) and loader.num_workers and hasattr(signal, "pthread_sigmask")):
        return iter(loader)
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(_initialise, own, os.getpid())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = own


def _initialise(own: Callable[[int], None] | None, trainer: int, worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=_watch, args=(trainer, os.getppid()), daemon=True).start()
    if own is not None:
        own(worker)


def _watch(trainer: int, parent: int) -> None:
    """End this worker once the training process is gone, or tells it to end."""
    with suppress(OSError):
        # With the forkserver start method, the parent is the server, which ends with the trainer.
        while os.getppid() == parent and not _told_to_end(trainer):
            os.kill(trainer, 0)  # This sends no signal, but raises if the process is gone.
    os._exit(0)


def _told_to_end(trainer: int) -> bool:
    if hasattr(signal, "sigtimedwait"):
        received = signal.sigtimedwait(SIGNALS, _POLL_S)
        return received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, trainer)
    time.sleep(_POLL_S)  # macOS cannot tell who sent a signal.
    return signal.SIGTERM in signal.sigpending()
