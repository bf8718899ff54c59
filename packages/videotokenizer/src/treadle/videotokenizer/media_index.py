"""A file that keeps what probing found in each of many videos, since probing reads every file through."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.input_files import content_digest, stamp
from treadle.videotokenizer.video import Video, probe

# Raise it whenever `probe` comes to find something else in the same file, so that the files are probed again.
VERSION = 2


class MediaIndex:
    """An index file. It knows each path's digest, and keeps the probes by digest, so a moved file needs no other.

    Args:
        in_order: Each file will be read once, from its start to its end. So all of it is hashed, and not a few blocks,
            and whether it can seek is not checked beforehand.
    """

    def __init__(self, path: Path, *, in_order: bool = False) -> None:
        self._path, self._in_order = path, in_order
        try:
            self._stored = json.loads(path.read_bytes())
            version = int(self._stored["version"])
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            self._stored, version = {"version": VERSION, "files": {}, "videos": {}}, VERSION
        if version > VERSION:
            raise ValueError(f"{path} is an index of version {version}; this release reads {VERSION}.")
        self._files: dict[str, dict[str, str]] = dict(self._stored["files"]) if version == VERSION else {}
        self._videos: dict[str, Any] = dict(self._stored["videos"]) if version == VERSION else {}
        self.left_out: dict[str, str] = {}  # What a run that began with version 1 goes on without. It is stored too.

    def update(self, paths: Sequence[Path]) -> None:
        """Probe the files that are new or have changed, and write the index."""
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            self._files = dict(zip(map(str, paths), pool.map(self._record, paths), strict=True))
        finally:
            # A large set may take longer than a job is given, so a job that is preempted keeps its probes too.
            pool.shutdown(wait=False, cancel_futures=True)
            record = {"version": VERSION, "files": self._files, "videos": dict(self._videos)}
            record |= {"left_out": self.left_out} if self.left_out else {}
            if self._videos and record != self._stored:
                with atomic_output(self._path) as temporary:
                    temporary.write_text(json.dumps(record))

    def video(self, path: Path) -> Video:
        """Return what probing found, or raise ValueError with the reason why it failed."""
        if error := self._files[str(path)].get("error"):
            raise ValueError(error)
        return Video.from_record(path, self._videos[self.digest(path)])

    def digest(self, path: Path) -> str:
        return self._files[str(path)]["digest"]

    def _record(self, path: Path) -> dict[str, str]:
        record: dict[str, str] = {}
        try:
            record["stamp"] = stamp(path)
            if (known := self._files.get(str(path), {})).get("stamp") == record["stamp"]:
                return known
            digest = record["digest"] = content_digest(path, whole=self._in_order)
            if digest not in self._videos:
                self._videos[digest] = probe(path).to_record(check_seeking=not self._in_order)
        except ValueError as error:
            record["error"] = str(error)
        except OSError as error:  # With no stamp it is tried again next time: a mount may come back.
            return {"error": f"{path}: {error.strerror or error}."}
        return record
