import collections
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from treadle.flowaudio.data.tables import read_table, read_text
from treadle.videotokenizer.video import VIDEO_SUFFIXES, sample_clips

SAMPLE_SOUNDS = Path(__file__).parent / "sample_sounds"
SOUND_SUFFIXES = frozenset({".aac", ".aif", ".aiff", ".flac", ".m4a", ".mka", ".mp3", ".oga", ".ogg", ".opus", ".wav",
                            ".wma"})  # fmt: skip
# A folder with all the names of one of these sets is a run, or the output of an evaluation.
_OUTPUT_SIGNS = ({"config.yaml", "checkpoints"}, {"scores.json", "generated"})
_TABLE_NAMES = frozenset(f"{stem}.{kind}" for stem in ("captions", "metadata") for kind in ("csv", "tsv", "jsonl"))
# A caption table's columns, in order of preference. A file name is a surer key than a bare "id".
_ID_COLUMNS = ("filename", "file", "filepath", "path", "videoid", "audioid", "clipid", "youtubeid", "id", "name",
               "video", "audio", "clip")  # fmt: skip
_CAPTION_COLUMNS = ("caption", "captions", "caption1", "text", "prompt", "description", "label")
_HINT = "It needs a column 'file' (or 'id') and a column 'caption' (or 'label')."


@dataclass(frozen=True)
class MediaFile:
    """A video or a sound. `name` is its path inside the media folder, with forward slashes."""

    name: str
    path: Path
    caption: str = ""


@dataclass(frozen=True)
class MediaListing:
    """A folder's media files in order of name, and `notes`: for each kind of caption problem, the names it affects."""

    files: list[MediaFile]
    notes: dict[str, list[str]] = field(default_factory=dict)


def list_media(folder: Path, captions: Path | None = None) -> MediaListing:
    """List the media under `folder`, leaving out hidden files and what this package has written there.

    A file's caption comes from the table `captions` (by default the folder's `captions.*` or `metadata.*`), or else
    from the first line of the `.txt` file beside it.
    """
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Give a folder of videos and sounds.")
    found = {path.relative_to(folder).as_posix(): path for path in _walk(folder)}
    visible = sorted(found)
    names = [name for name in visible if found[name].suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES]
    if not names:
        raise ValueError(f"{folder} holds no video or sound files (such as .mp4, .mkv, .wav, .flac or .mp3).")

    tables = [captions] if captions else [found[name] for name in visible if name.lower() in _TABLE_NAMES]
    if len(tables) > 1:
        raise ValueError(f"Both {tables[0]} and {tables[1]} may hold the captions. Keep one, or name one.")
    text_of, unmatched = _match_captions(tables[0], names) if tables else ({}, [])
    sidecars = {without_suffix(name): found[name] for name in visible if name.lower().endswith(".txt")}
    several_lines = []
    for name in names:
        sidecar = sidecars.get(name) or sidecars.get(without_suffix(name))
        if name in text_of or sidecar is None:
            continue
        lines = [" ".join(line.split()) for line in read_text(sidecar).splitlines() if line.strip()]
        text_of[name] = lines[0] if lines else ""
        if len(lines) > 1:
            several_lines.append(sidecar.relative_to(folder).as_posix())
    owners = {*names, *map(without_suffix, names)}
    unmatched += [f"{stem}.txt" for stem, path in sidecars.items() if stem not in owners and path not in tables]
    notes = {
        "captions with no file": unmatched,
        "files with no caption": [name for name in names if not text_of.get(name)],
        "caption files of several lines, of which the first is used": several_lines,
    }
    files = [MediaFile(name, found[name], text_of.get(name, "")) for name in names]
    return MediaListing(files, {note: cases for note, cases in notes.items() if cases})


def sample_media() -> MediaListing:
    """List the embedded samples: 98 short sounds and one video with a soundtrack. Their captions are model-written."""
    caption = "a large cartoon rabbit climbs out of its burrow and stretches"
    video = MediaFile("rabbit.mp4", sample_clips() / "rabbit.mp4", caption)
    return MediaListing([video, *list_media(SAMPLE_SOUNDS).files])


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


def read_captions(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, file name or id, caption) for each row that has a caption, with white space collapsed."""
    for line, cells in read_table(path, lambda names: len(_columns(names)) == 2, header_hint=_HINT):
        name, text = (cells[column] for column in _columns(cells))
        if text and not name:
            raise ValueError(f"{path}, line {line}: the caption {text!r} has no file name or id.")
        if text:
            yield line, name, " ".join(text.split())


def _columns(names: Collection[str]) -> list[str]:
    """Return the names of the id column and of the caption column, leaving out any that the table lacks."""
    best = (next((name for name in known if name in names), None) for known in (_ID_COLUMNS, _CAPTION_COLUMNS))
    return [name for name in best if name]


def _portable_name(name: str) -> str:
    """Return a path spelled the same on every system: with forward slashes, no leading `./`, and composed accents."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _as_number(name: str) -> str:
    """Spell a whole number one way, because a spreadsheet turns `007` into `7` or `7.0`."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else name


class _FileFinder:
    """Finds the media files that an id in a caption table may mean, trying the strictest reading first."""

    def __init__(self, names: Sequence[str]) -> None:
        spellings: list[Callable[[str], str]] = [str, str.casefold, _as_number]
        self._indexes: list[tuple[Callable[[str], str], dict[str, list[str]]]] = []
        for spell in spellings:
            for with_folders in (True, False):
                index = collections.defaultdict(list)
                for name in names:
                    key = _portable_name(name) if with_folders else _portable_name(name).rpartition("/")[2]
                    index[spell(key)].append(name)
                    index[spell(without_suffix(key))].append(name)
                self._indexes.append((spell, index))

    def __call__(self, caption_id: str) -> list[str]:
        segments = _portable_name(caption_id).split("/")
        # A table made elsewhere may give more of the path than lies inside the media folder.
        for depth, key in enumerate("/".join(segments[start:]) for start in range(len(segments))):
            for spell, index in self._indexes if depth == 0 else self._indexes[::2]:
                if spell(key) in index:
                    return index[spell(key)]
        return []


def _match_captions(table: Path, names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return each file's caption, and the ids that name no file."""
    find = _FileFinder(names)
    matched: dict[str, str] = {}
    first_lines: dict[str, int] = {}
    unmatched = []
    for line, key, text in read_captions(table):
        if not (candidates := find(key)):
            unmatched.append(key)
            continue
        name, *others = candidates
        if others:
            raise ValueError(f"{table}, line {line}: {key!r} may mean {name} or {others[0]}. Give the whole name.")
        first = first_lines.setdefault(name, line)
        if matched.setdefault(name, text) != text:
            raise ValueError(f"{table}: lines {first} and {line} give {name} different captions. Keep one.")
    if unmatched and not matched:
        raise ValueError(f"No id in {table} names a media file: it has {unmatched[0]!r}, the folder has {names[0]!r}.")
    return matched, unmatched
