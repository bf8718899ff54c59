"""Numbers as JSON Lines."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from treadle.callbacks.logger import Logger, move_tail


class JSONLines(Logger):
    """Appends a line `{"step": 50, "time": <Unix seconds>, "train/loss": 0.3, ...}` for each report.

    A step may have several lines. A value that is not finite is null, as JSON has no word for it. A scalar that is
    itself called "step" or "time" gets a trailing underscore. On a resume, later lines move to `<path>.abandoned`.
    """

    _file: BinaryIO

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = Path(path).expanduser()
        self._present: set[tuple[int, str]] = set()

    def open(self, step: int | None) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._present = set()
        if self._path.exists():
            move_tail(self._path, self._end_of(-1 if step is None else step), Path(f"{self._path}.abandoned"))
        self._file = self._path.open("ab")

    def _end_of(self, step: int) -> int:
        """The offset after the last whole line up to `step`. It notes the names that this step already has."""
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # The process died while writing it.
                    break
                if line.decode("utf-8-sig", "replace").strip():
                    try:
                        record = json.loads(line)
                        if record["step"] > step:
                            break
                    except (ValueError, KeyError, TypeError):
                        problem = f"Line {number} of {self._path} is not a JSON object with a step"
                        raise ValueError(f"{problem}. Mend or move the file, or log to another.") from None
                    if record["step"] == step:
                        self._present.update((step, name) for name in record)
                offset += len(line)
        return offset

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        named = {f"{name}_" if name in ("step", "time") else name: value for name, value in scalars.items()}
        new = {
            name: value if math.isfinite(value) else None
            for name, value in named.items()
            if (step, name) not in self._present
        }
        if new:
            self._file.write(json.dumps({"step": step, "time": round(time.time(), 3), **new}).encode() + b"\n")
            self._file.flush()

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
