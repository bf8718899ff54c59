import faulthandler
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from treadle.callbacks.checks import check_positive
from treadle.trainloop import Callback, Run

_STDERR = 2
_MAX_TIMEOUT_S = 1e9  # Thirty years. Much more overflows `faulthandler`'s timer.


class Watchdog(Callback, stored_as="watchdog"):
    """Prints the stack of every thread when the run hangs, to show where it is stuck.

    Any batch, step, validation or save counts as progress. The stacks are printed again for as long as the hang lasts.
    The timer is that of `faulthandler`, which fires even while native code holds the GIL. A process has only one such
    timer, so use only one `Watchdog`.

    Args:
        timeout_s: How many seconds without progress count as a hang. Make it longer than compiling or sampling takes.
            The stacks come up to 10% later than this.
        folder: Append the stacks to `stall_rank_<r>.txt` in this folder. By default they go to stderr, where the output
            of several ranks gets mixed.
        exit: After printing, end the process with status 1 and without saving, so that a scheduler can restart it.
    """

    draws_random = False
    makes_requests = False
    in_replay = False

    def __init__(
        self, timeout_s: float = 600.0, *, folder: str | os.PathLike[str] | None = None, exit: bool = False
    ) -> None:
        self._timeout_s, self._exit = check_positive("timeout_s", timeout_s, _MAX_TIMEOUT_S), exit
        self._folder = None if folder is None else Path(folder).expanduser()
        self._file: BinaryIO | None = None
        self._renew_at: float | None = None

    def on_fit_start(self, run: Run) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder / f"stall_rank_{run.rank}.txt").open("ab")
        self._renew_at = 0.0
        self._postpone_dump()

    def _postpone_dump(self, *args: Any, **kwargs: Any) -> None:
        # Setting the timer starts a thread. So it is set for a tenth longer, and left alone until that tenth is over.
        if self._renew_at is not None and (now := time.monotonic()) >= self._renew_at:
            slack_s = self._timeout_s / 10
            self._renew_at = now + slack_s
            faulthandler.dump_traceback_later(
                self._timeout_s + slack_s, repeat=True, file=self._file or _STDERR, exit=self._exit
            )

    # Each of these hooks shows that the run is moving.
    on_batch = on_step_end = on_validation_end = on_checkpoint_start = _postpone_dump

    def teardown(self, run: Run) -> None:
        if self._renew_at is not None:
            self._renew_at = None
            faulthandler.cancel_dump_traceback_later()
        if self._file is not None:
            self._file.close()
            self._file = None
