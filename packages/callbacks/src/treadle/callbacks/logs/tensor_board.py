import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]

from treadle.callbacks.logs import event_file
from treadle.callbacks.logs.config import as_text
from treadle.callbacks.logs.logger import FileLogger, move_tail
from treadle.callbacks.logs.summaries import charts_of_bins, summarize, valid_text
from treadle.trainloop import Media

_PREFIX, _SUFFIX = "events.out.tfevents.", ".treadle"
_NUMBER = r"-?\d[\d.]*(?:e[+-]\d+)?"
_BIN = re.compile(rf"(.+)/{_NUMBER}-{_NUMBER}")  # How a bin of a `Binned` metric is named.


class TensorBoard(FileLogger, stored_as="tensor_board"):
    """Logs scalars, every kind of `Media` and the run's settings to TensorBoard event files.

    On a resume or a rollback, the events of later steps move to files called `abandoned.*`, which TensorBoard ignores.
    So a run is one curve with one value per step. Under Custom Scalars, the bins of a `Binned` metric share one chart.

    Args:
        folder: The local folder for the event files. Give each run its own.
        config: The run's settings, as a mapping, a dataclass, an `argparse.Namespace` or text. They show under Text.
        strict: Let media that cannot be logged end the run. By default they give a warning.
    """

    makes_requests = False

    def __init__(self, folder: str | os.PathLike[str], *, config: Any = None, strict: bool = False) -> None:
        super().__init__(strict=strict)
        if "://" in str(folder):
            raise ValueError(f"TensorBoard writes to a local folder, not to {folder}.")
        self._folder = Path(folder).expanduser()
        self._config = None if config is None else as_text(config)
        self._binned: set[str] = set()  # The metrics whose bins have been logged.

    def open(self, step: int | None) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        last = -1 if step is None else step
        earlier = sorted(self._folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))
        self._already_logged = set()
        for path in reversed(earlier):
            if self._cut_after(path, last):
                break

        # Readers take files in the order of their names, whatever the clock of this machine says.
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        self._file = (self._folder / f"{_PREFIX}{stamp}{_SUFFIX}").open("xb", buffering=0)
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is running has read the abandoned events already. This tells it to forget them.
        # Its default, fast reader ignores that, and forgets those of a tag when the tag is next logged.
        self._write(step=last + 1, session_log=SessionLog(status=SessionLog.START))
        if self._config is not None:
            self.write_media(step or 0, "config", Media("text", self._config))
        if self._binned:
            self._write(step=step or 0, summary=Summary(value=[charts_of_bins(self._binned)]))

    def _cut_after(self, path: Path, step: int) -> bool:
        """Move the events after `step` aside, note the tags that it has, and return whether older steps remain."""
        offset, has_older = 0, False
        for event, end in event_file.read(path):
            if event.HasField("summary"):
                if event.step > step:
                    break
                if event.step == step:
                    self._already_logged.update((step, value.tag) for value in event.summary.value)
                self._binned |= _binned_metrics(value.tag for value in event.summary.value)
                has_older = has_older or event.step < step
            offset = end
        move_tail(path, offset, path.with_name(path.name.replace(_PREFIX, "abandoned.")))
        return has_older

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = (Summary.Value(tag=valid_text(name), simple_value=value) for name, value in scalars.items())
        self._write_values(step, values)
        if new := _binned_metrics(scalars) - self._binned:
            self._binned |= new
            self._write(step=step, summary=Summary(value=[charts_of_bins(self._binned)]))

    def write_media(self, step: int, name: str, media: Media) -> None:
        self._write_values(step, [summarize(valid_text(name), media)])

    def _write_values(self, step: int, values: Iterable[Summary.Value]) -> None:
        if new := [value for value in values if (step, value.tag) not in self._already_logged]:
            self._write(step=step, summary=Summary(value=new))

    def _write(self, **fields: Any) -> None:
        self._append(event_file.encode(Event(wall_time=time.time(), **fields)))


def _binned_metrics(names: Iterable[str]) -> set[str]:
    return {valid_text(match[1]) for name in names if (match := _BIN.fullmatch(name))}
