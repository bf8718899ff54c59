import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from treadle.callbacks.logs.logger import FileLogger, move_tail

# A file may hold a run of zeros where the machine died before its last writes were synced. No encoded text does.
_HOLE = bytes(8)


class JSONLines(FileLogger, stored_as="jsonlines"):
    """Logs scalars to a file, as lines such as `{"step": 50, "time": 1700000000.0, "train/loss": 0.3}`.

    "time" is in Unix seconds, and one step may have several lines. A value that is not finite is written as null. A
    scalar that is itself called "step" or "time" gets a trailing underscore. On a resume or a rollback, the lines of
    later steps move to `<path>.abandoned`.

    Args:
        path: The local file. Missing parent folders are made.
    """

    makes_requests = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = Path(path).expanduser()

    def open(self, step: int | None) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        self._already_logged = set()
        last_line = self._cut_after(-1 if step is None else step)
        self._file = self._path.open("ab", buffering=0)
        if not last_line.endswith(b"\n"):
            self._append(b"\n")

    def _cut_after(self, step: int) -> bytes:
        """Move the lines after `step` aside, note the names that it has, and return the last line that is kept."""
        offset, kept = 0, b"\n"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        record = json.loads(line)
                        if record["step"] > step:
                            break
                    except (ValueError, KeyError, TypeError):
                        is_torn = b"\n" not in line and b"\r" not in line  # The process died while writing it.
                        if is_torn or _HOLE in line:
                            break
                        raise ValueError(
                            f"Line {number} of {self._path} is not one JSON object with a step, in UTF-8 and ended by "
                            "LF or CRLF. Mend or move the file, or log to another."
                        ) from None
                    if record["step"] == step:
                        self._already_logged.update((step, name) for name in record)
                offset, kept = offset + len(line), line
        move_tail(self._path, offset, Path(f"{self._path}.abandoned"))
        return kept

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        named = {f"{name}_" if name in ("step", "time") else name: value for name, value in scalars.items()}
        new = {
            name: value if math.isfinite(value) else None
            for name, value in named.items()
            if (step, name) not in self._already_logged
        }
        if new:
            self._append(json.dumps({"step": step, "time": round(time.time(), 3), **new}).encode() + b"\n")
