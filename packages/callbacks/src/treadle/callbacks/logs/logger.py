"""What every logger shares: one writer among the ranks, resumes, and media that may fail."""

import logging
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path

from treadle.trainloop import Callback, Media, Run

log = logging.getLogger("treadle.callbacks")


class Logger(Callback, stored_as="logger"):
    """Sends a run's logs somewhere. Override `write_scalars`, and whichever other of the five methods you need.

    They are called on rank 0 only, and only during training, so validating a live run cannot disturb its logs.

    Args:
        strict: Let a failure in `write_media` end the run. By default it is a warning.
    """

    draws_random = False
    _strict = False
    _newest: int | None = None
    """The latest step since `open`, or None when closed."""

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict

    def open(self, step: int | None) -> None:
        """Logging goes on from `step`, so drop what was logged after it. None is a fresh start: drop everything.

        A rollback closes the logger and opens it again.
        """

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """A step may have several calls. Steps never go back between `open` and `close`."""
        raise NotImplementedError

    def write_media(self, step: int, name: str, media: Media) -> None:
        """By default media are ignored."""

    def flush(self) -> None:
        """A checkpoint is about to be taken: what was written will not be written again."""

    def close(self) -> None:
        """Training is leaving, for any reason."""

    def _is_writing(self, run: Run) -> bool:
        """Opens on demand, because an earlier callback may log before this one hears of a start or a rollback."""
        if not (run.is_main and run.fitting):
            return False
        if self._newest is None or run.step < self._newest:
            going_on = run.resumed or self._newest is not None
            self.teardown(run)
            self.open(run.step if going_on else None)
        self._newest = run.step
        return True

    def on_restore(self, run: Run) -> None:
        self._is_writing(run)

    def on_fit_start(self, run: Run) -> None:
        if type(self).write_scalars is Logger.write_scalars:
            raise TypeError(f"{type(self).__name__} must override write_scalars.")
        self._is_writing(run)

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if self._is_writing(run):
            self.write_scalars(run.step, scalars)

    def on_media(self, run: Run, name: str, media: Media) -> None:
        if self._is_writing(run):
            try:
                self.write_media(run.step, name, media)
            except Exception as error:
                if self._strict:
                    raise
                warnings.warn(f"{type(self).__name__} could not log {name!r}: {error}", stacklevel=2)

    def on_checkpoint_start(self, run: Run) -> None:
        if self._is_writing(run):
            self.flush()

    def teardown(self, run: Run) -> None:
        if self._newest is not None:
            self._newest = None
            self.close()


def move_tail(path: Path, offset: int, aside: Path) -> None:
    """Cut a log off at `offset`. The rest is appended to `aside`, since it may show why a run died."""
    if offset < path.stat().st_size:
        with path.open("rb") as source, aside.open("ab") as target:
            source.seek(offset)
            shutil.copyfileobj(source, target)
        os.truncate(path, offset)
        log.info("Moved the logs of steps that this run has not reached to %s.", aside)
