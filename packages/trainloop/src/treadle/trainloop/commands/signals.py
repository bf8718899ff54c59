"""Ends a command with status 75 when a job scheduler signals it outside the training loop, which has its own way."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from treadle.trainloop.resume.preemption import SCHEDULER_SIGNALS, UNFINISHED_STATUS

_RETRY_S = 0.1
_GRACE_S = 10.0  # torchrun, Slurm and Kubernetes kill a process 30 s after their SIGTERM.


class StoppedBySignal(SystemExit):
    """Raised in the main thread wherever the command is, so that it cleans up on its way out."""

    def __init__(self) -> None:
        super().__init__(UNFINISHED_STATUS)


@contextmanager
def stopping_on_signal() -> Iterator[None]:
    """Raise `StoppedBySignal` when a scheduler's signal comes. That works on the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watcher = _Watcher()
    try:
        with watcher.installed():
            yield
    except Exception as error:
        if watcher.signalled:  # The signal also ends the other ranks and the workers, and then this one fails.
            raise StoppedBySignal from error
        raise


def ignore_signals() -> None:
    """Keep a signal from replacing the exit status while Python shuts down, which with torch takes a second."""
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class _Watcher:
    """A signal handler, and a thread that sees to it that the signal takes effect."""

    def __init__(self) -> None:
        self.signalled = False
        self._ended = threading.Event()

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Python runs a handler only between two lines of the main thread, but writes to the wakeup socket at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        thread = threading.Thread(target=self._watch, args=(reader,), name="treadle-signals", daemon=True)
        thread.start()
        with reader, writer, ExitStack() as undo:
            for number in SCHEDULER_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, self) or signal.SIG_DFL)
            undo.callback(thread.join)
            undo.callback(writer.shutdown, socket.SHUT_WR)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            undo.callback(self._ended.set)
            yield

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True
        # An exception would cut a clean-up short, and in the import of a native module it can abort the process.
        importing = any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if not (self._ended.is_set() or importing or sys.exception()):
            raise StoppedBySignal

    def _watch(self, reader: socket.socket) -> None:
        """Repeat a signal until the command ends, and end it outright if it is stuck, as in a wait for another rank."""
        while received := reader.recv(1):
            number = received[0]
            if number in SCHEDULER_SIGNALS and (self.signalled or signal.getsignal(number) is self):
                deadline = time.monotonic() + _GRACE_S
                while not self._ended.wait(_RETRY_S):
                    if signal.getsignal(number) is not self:  # Training has begun. It may take longer, to save.
                        deadline = time.monotonic() + _GRACE_S
                    if time.monotonic() > deadline:
                        os._exit(UNFINISHED_STATUS)
                    os.kill(os.getpid(), number)
                    reader.recv(1)  # Each signal writes a byte, and the socket must not fill up.
                return


def _uninstall_in_child() -> None:
    """A forked worker is not the command: a signal to it must neither unwind its copy of the stack nor wake ours."""
    signal.set_wakeup_fd(-1)
    for number in SCHEDULER_SIGNALS:
        if isinstance(signal.getsignal(number), _Watcher):
            signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uninstall_in_child)
