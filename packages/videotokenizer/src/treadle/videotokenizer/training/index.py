"""The list of a run's usable files, with what probing found in each."""

import logging
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.media_index import MediaIndex
from treadle.videotokenizer.video import Video
from treadle.videotokenizer.video.files import find_masks, media_files
from treadle.videotokenizer.video.reader import frames_at

log = logging.getLogger(__name__)

_NOT_FOUND_BY_VERSION_1 = (".avif", ".mpo")


@dataclass(frozen=True)
class TrainingFile:
    """A video or still, under a name that is unique in its set, with its loss mask if it has one."""

    name: str
    video: Video
    mask: Video | None
    digest: str  # Of the content of both.
    kept: Sequence[int]  # The indices of the frames that the run uses. Lengths and ranges count these alone.

    @property
    def is_thinned(self) -> bool:
        """Whether `clips.fps` leaves out some of its frames."""
        return len(self.kept) < self.video.frames


def kept_frames(video: Video, fps: float | None) -> Sequence[int]:
    """Return the index of the first frame at or after each multiple of 1 / `fps` seconds. None comes twice."""
    if fps is None:
        return range(video.frames)
    times_s = np.arange(max(1, round(video.duration_s * fps, 6))) / fps
    return array("L", np.unique(frames_at(video, times_s)))  # A list would take five times the memory.


def check_skipped(skipped: int, total: int, limit: float) -> None:
    """Refuse a set with too many bad files. One is let through unless `limit` is 0, or a small set would fail."""
    if skipped >= total or (skipped > max(1, limit * total) if limit else skipped):
        advice = "" if skipped >= total else f", more than clips.max_skipped={limit} allows. Mend them, or raise it"
        raise ValueError(f"{skipped} of {total} files cannot be used{advice}.")


def check_lengths(file: TrainingFile, min_frames: int) -> None:
    """Refuse a video that is too short, or whose mask does not fit it."""
    video, mask = file.video, file.mask
    if video.frames > 1 and len(file.kept) < min_frames:
        at_rate = " at clips.fps" if file.is_thinned else ""
        raise ValueError(f"{video.path} has {len(file.kept)} frames{at_rate}, and clips.frames is {min_frames}.")
    if mask and mask.frames not in (1, video.frames):
        raise ValueError(f"{mask.path} has {mask.frames} frames; it needs 1, or {video.frames} like its video.")


def build_index(
    data: str, cache: Path, *, min_frames: int, max_skipped: float, fps: float | None = None, must_match: bool = False
) -> tuple[list[TrainingFile], dict[str, str]]:
    """Return the usable files that `data` names, and by name the reason why each other one is skipped.

    Args:
        cache: The index file, which spares probing the files that it knows.
        min_frames: A video that is shorter is skipped.
        fps: Faster videos are thinned to this many frames a second.
        must_match: The run goes on with the files that it had. If it began with an index of version 1, those that
            could not be read then stay out. Others are refused here, since its checkpoints have no fingerprint.
    """
    index, files = _Index(cache), media_files(data)
    index.left_out = index.left_out_by_version_1(files) if must_match else {}
    if unseen := [name for name in files if index.left_out.get(name) == ""]:
        log.warning("The run goes on without %d AVIF or MPO images. Add new_data=true to take them in.", len(unseen))
        files = {name: path for name, path in files.items() if index.left_out.get(name) != ""}
    masks = find_masks(list(files.values()))
    paths = list(dict.fromkeys([*files.values(), *masks.values()]))  # Two files may share a mask.
    if must_match and not index.fits_version_1(paths):
        raise ValueError(f"{data} holds other files than {cache} lists. Add new_data=true to go on with these.")
    index.update(paths)
    sources, skipped = [], {}
    for name, path in files.items():
        try:
            if name in index.left_out:
                raise ValueError(f"{index.left_out[name]} That was when the run began; new_data=true tries it again.")
            video = index.video(path)
            mask = index.video(masks[path]) if path in masks else None
            digest = digest_of(index.digest(each.path) for each in (video, mask) if each)
            source = TrainingFile(printable(name), video, mask, digest, kept_frames(video, fps))
            check_lengths(source, min_frames)
            sources.append(source)
        except ValueError as error:
            log.warning("Skipping a file: %s", printable(error))
            skipped[printable(name)] = printable(error)
    check_skipped(len(skipped), len(files), max_skipped)
    return sources, skipped


class _Index(MediaIndex):
    """A run's index, which may be of version 1."""

    def left_out_by_version_1(self, files: Mapping[str, Path]) -> dict[str, str]:
        """Return, by name, the error of each file that version 1 could not read, and "" if it did not find the file."""
        if self._stored["version"] != 1:
            return dict(self._stored.get("left_out", {}))
        records = self._stored["files"]  # By path, but the folder may have moved.
        errors = {
            (Path(path).name, each["stamp"][0]): each.get("error") for path, each in records.items() if "stamp" in each
        }
        left_out = {}
        for name, path in files.items():
            key = (path.name, path.stat().st_size if path.exists() else None)
            if errors.get(key) or (key not in errors and path.suffix.lower() in _NOT_FOUND_BY_VERSION_1):
                left_out[name] = errors.get(key) or ""
        return left_out

    def fits_version_1(self, paths: Sequence[Path]) -> bool:
        """Return False if the file is of version 1 and lists other files. Their sizes are all that it can tell by."""
        if self._stored["version"] != 1:
            return True
        sizes = [record["stamp"][0] for record in self._stored["files"].values() if "stamp" in record]
        return sorted(sizes) == sorted(path.stat().st_size for path in paths if path.exists())
