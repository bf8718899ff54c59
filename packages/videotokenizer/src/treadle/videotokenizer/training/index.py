"""The list of usable files, with what probing found in each. It is cached, since probing reads every file through."""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.video import Video, probe
from treadle.videotokenizer.video.files import find_masks, media_files

log = logging.getLogger(__name__)

_VERSION = 1


@dataclass(frozen=True)
class TrainingFile:
    """A video or still, under a name that is unique in its set, with its loss mask if it has one."""

    name: str
    video: Video
    mask: Video | None = None


def check_skipped(skipped: int, total: int, limit: float) -> None:
    """Refuse a set with too many bad files. One is let through unless `limit` is 0, or a small set would fail."""
    if skipped >= total or (skipped > max(1, limit * total) if limit else skipped):
        advice = "" if skipped >= total else f", more than clips.max_skipped={limit} allows. Mend them, or raise it"
        raise ValueError(f"{skipped} of {total} files cannot be used{advice}.")


def build_index(data: str, cache: Path, *, min_frames: int, max_skipped: float) -> tuple[list[TrainingFile], int]:
    """Return the usable files that `data` names, and how many were skipped. `cache` spares probing unchanged files.

    A file that cannot be read, or a video of fewer than `min_frames` frames, is named in a warning and skipped.
    """
    files = media_files(data)
    masks = find_masks(list(files.values()))
    records = _records([*files.values(), *masks.values()], cache)
    sources = []
    for name, path in files.items():
        try:
            video = _video(path, records)
            mask = _video(masks[path], records) if path in masks else None
            if 1 < video.frames < min_frames:
                raise ValueError(f"{path} has {video.frames} frames, and clips.frames is {min_frames}.")
            if mask and mask.frames not in (1, video.frames):
                raise ValueError(f"{mask.path} has {mask.frames} frames; it needs 1, or {video.frames} like its video.")
            sources.append(TrainingFile(name, video, mask))
        except ValueError as error:
            log.warning("Skipping a file: %s", error)
    skipped = len(files) - len(sources)
    check_skipped(skipped, len(files), max_skipped)
    if skipped:
        log.warning("Skipped %d of %d files in %s.", skipped, len(files), data)
    return sources, skipped


def _video(path: Path, records: dict[str, Any]) -> Video:
    record = records[str(path)]
    if "error" in record:
        raise ValueError(record["error"])
    return Video.from_record(path, record["video"])


def _records(paths: Sequence[Path], cache: Path) -> dict[str, Any]:
    known = _read_cache(cache)

    def record(path: Path) -> dict[str, Any]:
        try:
            status = path.stat()
            stamp = [status.st_size, status.st_mtime_ns]
            if known.get(str(path), {}).get("stamp") == stamp:
                return dict(known[str(path)])
            return {"stamp": stamp, "video": probe(path).to_record()}
        except ValueError as error:
            return {"stamp": stamp, "error": str(error)}
        except OSError as error:  # With no stamp it is tried again next time: a mount may come back.
            return {"error": f"{path}: {error.strerror or error}."}

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        records = dict(zip(map(str, paths), pool.map(record, paths), strict=True))
    if records != known and any("video" in each for each in records.values()):
        with atomic_output(cache) as temporary:
            temporary.write_text(json.dumps({"version": _VERSION, "files": records}))
    return records


def _read_cache(cache: Path) -> dict[str, Any]:
    try:
        stored = json.loads(cache.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if stored["version"] > _VERSION:
        raise ValueError(f"{cache} is an index of version {stored['version']}; this release reads {_VERSION}.")
    return dict(stored["files"])
