"""The base class of loggers, and what those that write local files share."""

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from treadle.callbacks.checks import log
from treadle.trainloop import Callback, Media, Run


class Logger(Callback, stored_as="logger"):
    """The base class for callbacks that send a run's logs to a file or a service.

    Override `write_scalars`, and any of `open`, `write_media`, `flush` and `close`. These methods are called only on
    rank 0, and only during training. So a script that evaluates a running job's checkpoints cannot disturb its logs.

    Args:
        strict: Let an exception in `write_media` end the run. By default it becomes a warning.
    """

    draws_random = False
    in_replay = False
    _strict = False
    _newest_step: int | None = None  # The last step seen since `open`, or None while the logger is closed.

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict

    def open(self, step: int | None) -> None:
        """Open the log, when training starts or resumes, and again after a rollback.

        Args:
            step: The step that training goes on from. Drop whatever was logged after it, because those steps will be
                logged again. None means a new run, for which you drop everything.
        """

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Record numbers by name. One step may have several calls. Steps never decrease between `open` and `close`."""
        raise NotImplementedError

    def write_media(self, step: int, name: str, media: Media) -> None:
        """Record an image, a video, a sound or other `Media`. By default, media are ignored."""

    def flush(self) -> None:
        """Make the log durable. A checkpoint follows, and a resume from it does not log the earlier steps again."""

    def close(self) -> None:
        """Release the file or the connection. It is called when training ends for any reason, and at a rollback."""

    def _open_if_needed(self, run: Run) -> bool:
        """Open the log, or reopen it after a rollback, and return whether this rank is to write now."""
        # Every hook calls this, as an earlier callback may log before this one hears of a start or a rollback.
        if not (run.is_main and run.fitting):
            return False
        if self._newest_step is None or run.step < self._newest_step:
            going_on = run.resumed or self._newest_step is not None
            self.teardown(run)
            self.open(run.step if going_on else None)
        self._newest_step = run.step
        return True

    def on_restore(self, run: Run) -> None:
        self._open_if_needed(run)

    def on_fit_start(self, run: Run) -> None:
        if type(self).write_scalars is Logger.write_scalars:
            raise TypeError(f"{type(self).__name__} must override write_scalars.")
        self._open_if_needed(run)

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if self._open_if_needed(run):
            self.write_scalars(run.step, scalars)

    def on_media(self, run: Run, name: str, media: Media) -> None:
        if self._open_if_needed(run):
            try:
                self.write_media(run.step, name, media)
            except Exception as error:
                if self._strict:
                    raise
                warnings.warn(f"{type(self).__name__} could not log {name!r}: {error}", stacklevel=2)

    def on_checkpoint_start(self, run: Run) -> None:
        if self._open_if_needed(run):
            self.flush()

    def teardown(self, run: Run) -> None:
        if self._newest_step is not None:
            self._newest_step = None
            self.close()


class FileLogger(Logger, stored_as="file_logger"):
    """A logger whose `open` opens a local file, `_file`, without a buffer, to append to."""

    _file: BinaryIO
    _already_logged: set[tuple[int, str]]  # The (step, name) pairs of the resumed step that the log held at `open`.

    def _append(self, record: bytes) -> None:
        """Write all of a record or none of it. Readers stop at one that is torn, and would miss all that follow."""
        end = self._file.tell()
        try:
            with _naming(self._file.name):
                while record:
                    record = record[self._file.write(record) :]
        except BaseException:
            self._file.truncate(end)
            self._file.seek(end)
            raise

    def flush(self) -> None:
        with _naming(self._file.name):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def move_tail(path: Path, offset: int, aside: Path) -> None:
    """Cut a log off at `offset`. The rest is appended to `aside`, since it may show why a run died."""
    if offset < path.stat().st_size:
        with path.open("rb") as source, _naming(aside), aside.open("ab") as target:
            source.seek(offset)
            shutil.copyfileobj(source, target)
        os.truncate(path, offset)
        log.info("Moved the logs of steps that this run has not reached to %s.", aside)


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    """Add the file's name to the error of a failed write, which has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
