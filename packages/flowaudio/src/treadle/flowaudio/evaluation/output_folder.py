"""Writing the folder of an evaluation, laid out as av-benchmark reads it."""

import csv
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath

import numpy as np

from treadle.checkpointing import atomic_output
from treadle.flowaudio.data.groups import StoredClip
from treadle.flowaudio.data.media import SOUND_SUFFIXES, without_suffix
from treadle.flowaudio.sound.audio import Audio
from treadle.trainloop import Ranks
from treadle.videotokenizer.video import VIDEO_SUFFIXES, VideoWriter, add_sound, probe

_OWN_NAMES = {"generated", "real", "videos", "captions.csv", "scores.json"}
_OWN_SUFFIXES = {"generated": ".flac", "real": ".flac", "videos": ".mp4"}
_VIDEO_SHORT_SIDE = 360


def clip_names(items: Sequence[StoredClip]) -> list[str]:
    """Name each clip after its source, with its start in ms unless that is 0. Names are unique in any letter case."""
    names, taken = [], set()
    for item in items:
        has_suffix = PurePosixPath(item.source).suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES
        stem = re.sub(r"[^\w.-]|^\.", "_", without_suffix(item.source) if has_suffix else item.source)
        stem = stem.encode()[-200:].decode(errors="ignore") + (f"_{round(1000 * item.start_s)}" if item.start_s else "")
        name, count = stem, 1
        while name.casefold() in taken:
            count += 1
            name = f"{stem}-{count}"
        taken.add(name.casefold())
        names.append(name)
    return names


def check_output(path: Path) -> None:
    """Raise unless `path` is free, or holds an earlier output and nothing else, since all of it is replaced."""
    found = {each.name for each in path.iterdir()} - {".DS_Store"} if path.is_dir() else set()
    if path.is_file() or (found and not ("scores.json" in found and found <= _OWN_NAMES)):
        raise FileExistsError(f"{path} holds files that evaluate did not write. Choose a new folder.")
    for name, suffix in _OWN_SUFFIXES.items():
        for each in (path / name).glob("[!.]*"):
            if each.suffix != suffix:
                raise FileExistsError(f"{each} was not written by evaluate. Move it, or choose a new folder.")


@contextmanager
def shared_output(path: Path | None, ranks: Ranks) -> Iterator[Path | None]:
    """Yield a folder that all ranks fill, and that replaces `path` once they have."""
    if path is None:
        yield None
        return
    check_output(path)
    with atomic_output(path, replace_folder=True) if ranks.is_main else nullcontext(path) as folder:
        yield ranks.broadcast(folder)
        ranks.barrier()
        if ranks.is_main:
            check_output(path)  # Again, since hours may have passed.


def write_tables(folder: Path, names: Sequence[str], items: Sequence[StoredClip], scores: Mapping[str, object]) -> None:
    with (folder / "captions.csv").open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(["name", "caption"])
        for name, item in zip(names, items, strict=True):
            # A leading space keeps a spreadsheet from running a caption as a formula, and text encoders drop it.
            table.writerow([name, f" {item.caption}" if item.caption.startswith(tuple("=+-@")) else item.caption])
    (folder / "scores.json").write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def write_clip(folder: Path, name: str, real: Audio, generated: Audio, source: Path | None, start_s: float) -> None:
    """Write a clip's two sounds and, given its `source` video, that stretch of it with the generated sound."""
    generated.save(folder / "generated" / f"{name}.flac")
    real.save(folder / "real" / f"{name}.flac")
    if source is None:
        return
    video = probe(source)
    first, stop = np.searchsorted(video.times_s, [start_s - 1e-3, start_s + generated.duration_s]).tolist()
    first = min(first, video.frames - 1)
    size = video.scaled(min(_VIDEO_SHORT_SIDE, video.height, video.width))
    times_s = video.times_s[first:] - video.times_s[first]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Here, where a rerun clears it after a kill.
        silent = Path(scratch, "silent.mp4")  # Encoded again, since the clip may start between keyframes.
        with VideoWriter(silent, rate=video.rate, times_s=times_s) as writer:
            writer.write(video.clip(first, max(1, stop - first), size=size))
        add_sound(probe(silent), folder / "videos" / f"{name}.mp4", generated.samples.numpy(), generated.sample_rate)
