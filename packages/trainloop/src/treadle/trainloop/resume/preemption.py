"""Turns a scheduler's warning, or Ctrl-C, into a request that the loop honours between steps."""

import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Preempted(SystemExit):
    """The run stopped before its end. Uncaught, it exits with status 75 (EX_TEMPFAIL, "try again").

    Attributes:
        step: Where it stopped.
    """

    def __init__(self, step: int) -> None:
        super().__init__(75)
        self.step = step


class Preemption:
    """A context that catches the preemption signals and sets `signalled`. That works on the main thread only.

    `signalled` stays set until it is acted on, so a signal in the last step of one `fit` stops the next.
    """

    def __init__(self) -> None:
        self.signalled = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._catch) for number in SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True
        if number == signal.SIGINT:
            # The second Ctrl-C goes to the kernel, which ends even a process that is stuck in native code.
            # An interactive session is worth keeping, and gets a KeyboardInterrupt.
            signal.signal(number, signal.default_int_handler if hasattr(sys, "ps1") else signal.SIG_DFL)
