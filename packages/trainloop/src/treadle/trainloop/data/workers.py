"""Reading data in worker processes, which outlast a preemption signal but never their parent."""

import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from treadle.trainloop.resume import generators
from treadle.trainloop.resume.preemption import SIGNALS

_POLL_S = 0.5

# torch tells what became of a worker only in the words of its errors.
_DIED = re.compile(r"DataLoader worker \(pid(?:\(s\))? [\d, ]+\) (?:is killed by signal: ([^.]+)|exited unexpectedly)")
_RAISED = re.compile(
    r"Caught (\w+) in DataLoader worker process \d+\.\n.*\n  File [^\n]*\n(?:  [^\n]*\n)*(.*)", re.DOTALL
)


class WorkerError(ChildProcessError, RuntimeError):
    """A worker died, or raised an error that cannot be rebuilt here. torch raises a `RuntimeError` for both."""


@contextmanager
def readable_errors() -> Iterator[None]:
    """Make the failure of a worker one line. torch raises a worker's death wherever the main thread happens to be."""
    try:
        yield
    except Exception as error:
        text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        if (died := _DIED.match(text)) or _broke_off_a_handover(error):
            how = f"was ended by a signal ({died[1]})" if died and died[1] else "was killed, or ended by itself"
            raise WorkerError(
                f"A loader worker {how}. The usual cause is too little memory, or too little "
                "shared memory in a container: try fewer workers or smaller batches."
            ) from error
        if not (raised := _RAISED.match(text)):
            raise
        kind, last_line = raised[1], " ".join(raised[2].split())
        if kind != type(error).__name__:
            raise WorkerError(f"A loader worker failed with {last_line}") from error
        error.args = (type(text)(last_line.partition(": ")[2]),)  # A KeyError's text has a class of its own.
        error.add_note(text)
        raise


def _broke_off_a_handover(error: Exception) -> bool:
    """Tell whether a worker vanished while it was handing over a tensor, before torch had heard of its death."""
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return isinstance(error, ConnectionError | FileNotFoundError | EOFError) and "rebuild_storage_fd" in functions


def read_in_workers(dataset: Dataset[Any], keys: Iterable[Any] | None, count: int, pin: bool) -> Iterator[Any]:
    """Yield the items of `dataset` at `keys`, in order, read by `count` workers. An iterable dataset has no keys."""
    # A DataLoader takes a seed from the global generator as it starts, unless it has a generator of its own.
    options: dict[str, Any] = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator()}
    items: Any = start(DataLoader(dataset, sampler=keys, num_workers=count, pin_memory=pin, **options))
    try:
        yield from items
    finally:
        items._shutdown_workers()  # After an error, its traceback would keep them alive.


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
