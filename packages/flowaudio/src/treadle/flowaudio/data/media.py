import glob
import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle.videotokenizer.video import VIDEO_SUFFIXES, Captions, MediaShards, sample_clips

SAMPLE_SOUNDS = Path(__file__).parent / "sample_sounds"
SOUND_SUFFIXES = frozenset({".aac", ".aif", ".aiff", ".flac", ".m4a", ".mka", ".mp3", ".oga", ".ogg", ".opus", ".wav",
                            ".wma"})  # fmt: skip
NO_CAPTION = "files with no caption"
# A folder with all the names of one of these sets is a run, or the output of an evaluation.
_OUTPUT_SIGNS = ({"config.yaml", "checkpoints"}, {"scores.json", "generated"})


class Member(NamedTuple):
    """Where a file is in tar shards, and the hash of its bytes."""

    shards: MediaShards
    sample: int
    extension: str
    sha256: str


@dataclass(frozen=True)
class MediaFile:
    """A video or a sound. `name` is its path inside the media folder, with forward slashes, or `SHARD/MEMBER`."""

    name: str
    path: Path | Member
    caption: str = ""
    more_captions: tuple[str, ...] = ()
    sound: "MediaFile | None" = None  # A video's sound, if that is stored apart.

    def __str__(self) -> str:
        return str(self.path) if isinstance(self.path, Path) else self.name

    def opened(self) -> AbstractContextManager[Path]:
        """Return a context in which the file is on disk."""
        if isinstance(self.path, Path):
            return nullcontext(self.path)
        return self.path.shards[self.path.sample].as_file(self.path.extension)

    def sha256(self) -> str | None:
        """Return the hash of the file and of any separate sound, or None if it cannot be read."""
        own = file_hash(self.path) if isinstance(self.path, Path) else self.path.sha256
        return hashlib.sha256(f"{own}{self.sound.sha256()}".encode()).hexdigest() if self.sound else own


@dataclass(frozen=True)
class MediaListing:
    """A folder's media files in order of name, and `notes`: for each kind of caption problem, the names it affects."""

    files: list[MediaFile]
    notes: dict[str, list[str]] = field(default_factory=dict)


def list_media(folder: Path, captions: Path | None = None, *, as_first_release: bool = False) -> MediaListing:
    """List the media under `folder`, leaving out hidden files and what this package has written there.

    `captions` and `as_first_release` are the table and the option of `Captions.from_folder`.
    """
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Give a folder of videos and sounds, or tar shards.")
    found = {path.relative_to(folder).as_posix(): path for path in _walk(folder)}
    names = [name for name in sorted(found) if found[name].suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES]
    if not names:
        raise ValueError(f"{folder} holds no video or sound files (such as .mp4, .mkv, .wav, .flac or .mp3).")

    listed = Captions.from_folder(folder, found, names, captions, as_first_release=as_first_release)
    files = []
    for name in names:
        first, *more = listed.by_file.get(name) or [""]
        files.append(MediaFile(name, found[name], first, tuple(more)))
    notes = listed.notes | {NO_CAPTION: [file.name for file in files if not file.caption]}
    return MediaListing(files, {note: cases for note, cases in notes.items() if cases})


def has_media(source: Path) -> bool:
    """Tell whether a folder holds a video or a sound, or a glob matches one."""
    paths = _walk(source) if source.is_dir() else map(Path, glob.iglob(str(source), recursive=True))  # noqa: PTH207
    return any(path.suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES for path in paths)


def sample_sounds() -> Path:
    """Return the folder of the sample sounds that come with the package.

    It holds 98 short FLAC files, most of them percussion, and model-written captions in `captions.csv`.
    """
    return SAMPLE_SOUNDS


def sample_media() -> MediaListing:
    """List the embedded samples: 98 short sounds and one video with a soundtrack. Their captions are model-written."""
    caption = "a large cartoon rabbit climbs out of its burrow and stretches"
    video = MediaFile("rabbit.mp4", sample_clips() / "rabbit.mp4", caption)
    return MediaListing([video, *list_media(SAMPLE_SOUNDS).files])


def file_hash(path: Path) -> str | None:
    """Return the SHA-256 of a file, or None if it cannot be read."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def without_suffix(name: str) -> str:
    """Drop the extension of a path with forward slashes."""
    return name.removesuffix(PurePosixPath(name).suffix)


def _walk(folder: Path) -> Iterator[Path]:
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        inside, resolved = {*folders, *names}, Path(parent).resolve()
        # A run or an evaluation kept among the media holds generated sound, which must not become training data.
        if resolved in seen or (seen and any(signs <= inside for signs in _OUTPUT_SIGNS)):
            folders.clear()
            continue
        seen.add(resolved)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))
