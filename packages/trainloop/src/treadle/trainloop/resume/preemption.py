"""Turns a job scheduler's signal, or Ctrl-C, into a request that the loop honours between steps."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SCHEDULER_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
SIGNALS = [*SCHEDULER_SIGNALS, signal.SIGINT]
UNFINISHED_STATUS = 75


class Preempted(SystemExit):
    """Raised by `Trainer.fit` when a signal or a callback stops the run before its end.

    If the trainer has a checkpointer, the checkpoint is saved first. This is a `SystemExit`, so if you do not catch it,
    the script exits without a traceback. Its exit status is 75 (`EX_TEMPFAIL`), which means "try again".

    Attributes:
        step: The number of steps that the run had done.
    """

    def __init__(self, step: int) -> None:
        super().__init__(UNFINISHED_STATUS)
        self.step = step


class Preemption:
    """Records whether a preemption signal has come.

    `signalled` stays set until it is acted on, so a signal in the last step of one `fit` stops the next.
    """

    signalled = False

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catch the signals for as long as the context lasts. That works on the main thread only."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._catch) for number in SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True
        if number == signal.SIGINT:
            # The second Ctrl-C goes to the kernel, which ends even a process that is stuck in native code.
            # An interactive session is worth keeping, and gets a KeyboardInterrupt.
            signal.signal(number, signal.default_int_handler if hasattr(sys, "ps1") else signal.SIG_DFL)
