"""What becomes of the saves that nobody has waited for when the process ends: they finish, or the process fails."""

import atexit
import concurrent.futures.thread  # noqa: F401  # Imported first, so that its exit hook runs after this module's.
import contextlib
import multiprocessing
import os
import sys
import threading
from typing import Any, Protocol

from treadle.checkpointing.save.lock import release_abandoned_locks


class Save(Protocol):
    done: threading.Event
    error: Exception | None


unheard: set[Save] = set()  # The saves in flight, and those whose failure has not been raised to anyone.
# Whether the script has ended, so that a new thread might never be waited for.
has_begun = not threading.main_thread().is_alive()
_reported: set[Save] = set()


def finish_saves() -> None:
    """Wait for every save in flight. Print each failure, and keep the process from ending with status 0."""
    global has_begun
    has_begun = True
    for save in unheard.copy():
        save.done.wait()
        if save.error is not None and save not in _reported:
            _reported.add(save)
            print(f"treadle.checkpointing: {save.error}", file=sys.stderr, flush=True)
    if unheard & _reported and not isinstance(sys.stderr, _FailingStream):
        sys.stderr = _FailingStream(sys.stderr)


def _at_end() -> None:
    finish_saves()
    release_abandoned_locks()


class _FailingStream:
    """Stands in for stderr, and fails Python's last flush of it, which makes the exit status 120.

    An exit hook has no other way to set the status but `os._exit`, which would lose what other files have buffered.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        # A child of `multiprocessing` ends without finalizing.
        if unheard & _reported and (sys.is_finalizing() or multiprocessing.parent_process() is not None):
            raise OSError("A checkpoint was not written.")


# Thread pools stop taking work before `atexit` runs, and object storage looks up its host on one. So this needs the
# earlier hook that they use themselves. `atexit` is for the saves that other threads start after that.
with contextlib.suppress(RuntimeError):  # Python is already shutting down.
    threading._register_atexit(_at_end)  # type: ignore[attr-defined]
atexit.register(_at_end)
os.register_at_fork(after_in_child=unheard.clear)
