"""Keeping jobs on one store apart. The locks are the kernel's, so they end with a job that is killed."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.checkpointing import FolderInUseError
from treadle.flowaudio.data.store import MANIFEST

log = logging.getLogger(__name__)
_WRITER_LOCK = ".lock"


@contextmanager
def sole_writer(store: Path, *, wait: bool) -> Iterator[None]:
    """Claim a store for one extraction. If another has it, refuse, or `wait` until that has finished."""
    store.mkdir(parents=True, exist_ok=True)
    path = store / _WRITER_LOCK
    try:
        descriptor = _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB, os.O_CREAT)
    except BlockingIOError:
        if not wait:
            raise FolderInUseError(f"Another job is extracting into {store}. Wait until it has ended.") from None
        log.info("Waiting for another job that is extracting into %s.", store)
        descriptor = _lock(path, fcntl.LOCK_EX, os.O_CREAT)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        _unlock(descriptor)


@contextmanager
def reading(store: Path) -> Iterator[None]:
    """Keep extractions from changing a store. The lock is on its manifest, so the store may be read-only."""
    descriptor = _lock(store / MANIFEST, fcntl.LOCK_SH)
    try:
        yield
    finally:
        _unlock(descriptor)


@contextmanager
def without_readers(store: Path) -> Iterator[None]:
    """Refuse if a job is reading the store. In the block, mark the store as unfinished, which keeps new ones out."""
    try:
        descriptor = _lock(store / MANIFEST, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FolderInUseError(
            f"Another job is reading {store}, whose files have changed. Wait until it has ended, or use a new folder."
        ) from None
    try:
        yield
    finally:
        _unlock(descriptor)


def _lock(path: Path, operation: int, flags: int = 0) -> int:
    """Return a descriptor that holds a lock on the file that is at `path` now."""
    while True:
        # NFS gives an exclusive lock only on a file that is open for writing.
        for_writing = operation & fcntl.LOCK_EX and (os.access(path, os.W_OK) or not path.exists())
        descriptor = os.open(path, flags | (os.O_RDWR if for_writing else os.O_RDONLY), 0o666)
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except OSError:  # This file system has no locks. A reader still refuses a shard that was replaced.
            return descriptor
        with suppress(FileNotFoundError):  # The last holder may have removed or replaced the file.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _unlock(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a forked worker has the descriptor too.
    os.close(descriptor)
