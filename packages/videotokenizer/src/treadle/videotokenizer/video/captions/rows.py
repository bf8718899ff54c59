"""Reading caption tables, as people write them and as data sets are published."""

import collections
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from posixpath import splitext
from typing import NamedTuple

from treadle.videotokenizer.video.captions.tables import json_cells, parse_json, read_table

# A caption table's columns, in order of preference. A file name is a surer key than a bare "id".
_ID_COLUMNS = ("filename", "file", "filepath", "path", "videoid", "audioid", "clipid", "youtubeid", "id", "name",
               "video", "audio", "clip", "ytid", "videofilename", "audiofilename")  # fmt: skip
_CAPTION_COLUMNS = ("caption", "captions", "caption1", "text", "prompt", "description", "label", "transcription")
_LIST_COLUMNS = set(_CAPTION_COLUMNS) - {"label"}  # A list of labels describes a sound together.
_START_COLUMNS = ("starttime", "startseconds", "starts", "start")
_HINT = "It needs a column 'file' (or 'id') and a column 'caption' (or 'label')."
_VGGSOUND_ROW = re.compile(r"[\w-]{11}([,;\t]) *[\d.]+\1.+\1 *(train|test)\1*\s*")
# AudioCaps and VGGSound list ten seconds of a YouTube video, by its id and a start. Downloaders name the files so:
_YOUTUBE_NAMES = ("{id}_{start:06}", "{id}_{start}", "{id}_{start}_{end}", "{id}_{start}.000_{end}.000",
                  "{id}_{start_ms}_{end}000", "{id}")  # fmt: skip


class CaptionRow(NamedTuple):
    """A row that has at least one caption. `name` is a file name or an id, and the other cells may be empty."""

    place: str
    name: str
    texts: list[str]  # With white space collapsed.
    start: str
    split: str
    audiocap_id: str


def read_captions(path: Path, *, as_first_release: bool = False) -> Iterator[CaptionRow]:
    """Yield the rows that have a caption."""
    rows = read_table(
        path,
        lambda names: bool(_first_of(_ID_COLUMNS, names) and _first_of(_CAPTION_COLUMNS, names)),
        header_hint=_HINT,
        default_header=_vggsound_header,
        lists=() if as_first_release else _LIST_COLUMNS,
    )
    for place, cells in rows:
        texts, name = _texts_of(cells, as_first_release=as_first_release), _file_id(cells)
        if texts and not name:
            raise ValueError(f"{path}, {place}: the caption {texts[0]!r} has no file name or id.")
        if texts:
            start = _as_number(cells.get(_first_of(_START_COLUMNS, cells), ""))
            yield CaptionRow(place, name, texts, start, cells.get("split", "").lower(), cells.get("audiocapid", ""))


def json_captions(text: str, name: str) -> list[str]:
    """Return the captions in the JSON object that describes one file. Its keys are read as a table's columns."""
    if not isinstance(record := parse_json(text), dict):
        raise ValueError(f"{name} is not a JSON object.")
    cells = json_cells({key: value for key, value in record.items() if _is_text(value)}, _LIST_COLUMNS)
    cells = {column: cell.strip() for column, cell in cells.items()}
    return _texts_of(cells) if _first_of(_CAPTION_COLUMNS, cells) else []


def _is_text(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _texts_of(cells: Mapping[str, str], *, as_first_release: bool = False) -> list[str]:
    columns = [_first_of(_CAPTION_COLUMNS, cells)]
    if columns != ["label"] and not as_first_release:  # Such as Clotho's caption_1 to caption_5.
        columns += [name for name in cells if name.rstrip("0123456789") == columns[0].rstrip("1")]
    return list(dict.fromkeys(_plain_spaces(cells[column]) for column in columns if cells[column]))


def _first_of(known: Sequence[str], names: Collection[str]) -> str:
    return next((name for name in known if name in names), "")


def _vggsound_header(first_line: str) -> str | None:
    match = _VGGSOUND_ROW.fullmatch(first_line.replace('"', ""))
    return match[1].join(("youtube_id", "start", "label", "split")) if match else None


def _file_id(cells: Mapping[str, str]) -> str:
    # WavCaps has this placeholder in every row. Its files are ID.flac, whatever a row's `file_name` or `id` ends in.
    if cells.get("audio") == "wav_path" and "id" in cells:
        return cells["id"].removesuffix(".wav")
    return cells[_first_of(_ID_COLUMNS, cells)]


def _portable_name(name: str) -> str:
    """Return a path spelled the same on every system: with forward slashes, no leading `./`, and composed accents."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _plain_spaces(text: str) -> str:
    return " ".join(text.split())


def _as_number(name: str) -> str:
    """Spell a whole number one way, because a spreadsheet turns `007` into `7` or `7.0`."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else name


class _FileFinder:
    """Finds the media files that a row may mean, trying the strictest reading first."""

    def __init__(self, names: Sequence[str], as_first_release: bool) -> None:
        spellings: list[Callable[[str], str]] = [str, str.casefold, _as_number]
        self._indexes = [
            (spell, _index(names, spell, with_folders)) for spell in spellings for with_folders in (True, False)
        ]
        # Cells are stripped, and some of Clotho's file names begin with a space.
        self._stripped = {} if as_first_release else _index(names, _plain_spaces, with_folders=False)

    def __call__(self, row: CaptionRow) -> tuple[list[str], tuple[str, ...]]:
        """Return the files, and the folders at the start of the row's path that had to be left out to find them."""
        segments = _portable_name(row.name).split("/")
        # A table made elsewhere may give more of the path than lies inside the media folder.
        for depth, key in enumerate("/".join(segments[start:]) for start in range(len(segments))):
            for spell, index in self._indexes if depth == 0 else self._indexes[::2]:
                if spell(key) in index:
                    return index[spell(key)], tuple(filter(None, segments[:depth]))
        return next((self._stripped[key] for key in _other_names(row) if key in self._stripped), []), ()


def match_rows(
    table: Path, names: Sequence[str], folder: Path | None, *, as_first_release: bool
) -> Iterator[tuple[CaptionRow, str | None]]:
    """Yield each row that has a caption, with the name of the file in `folder` that it means, or None.

    A table may cover more than this folder: `test/1.mp4` must not be taken for the `1.mp4` in the folder `train`.
    """
    find = _FileFinder(names, as_first_release)
    found = [(row, *find(row)) for row in read_captions(table, as_first_release=as_first_release)]
    own = [part.casefold() for part in Path(os.path.abspath(folder)).parts] if folder else []  # noqa: PTH100

    def likeness(left_out: tuple[str, ...]) -> int:
        """Count the last of these folders that are the last of `folder` too."""
        pairs = zip(reversed(left_out), reversed(own), strict=False)
        return len(list(takewhile(lambda pair: pair[0].casefold() == pair[1], pairs)))

    best = max((likeness(left_out) for _, files, left_out in found if files), default=0)
    named_in_full = {files[0] for _, files, left_out in found if files and not left_out}
    earlier: dict[str, tuple[CaptionRow, tuple[str, ...]]] = {}
    for row, files, left_out in found:
        if len(files) > 1:
            raise ValueError(
                f"{table}, {row.place}: {row.name!r} may mean {files[0]} or {files[1]}. Give the whole name."
            )
        name = files[0] if files else None
        if name and left_out and not as_first_release:
            if likeness(left_out) < best or (not best and name in named_in_full):
                name = None
            elif (first := earlier.setdefault(name, (row, left_out)))[1] != left_out and not best:
                raise ValueError(
                    f"{table}: both {first[0].name!r} and {row.name!r} may mean {name}. Keep the right one."
                )
        yield row, name


def _index(names: Sequence[str], spell: Callable[[str], str], with_folders: bool) -> dict[str, list[str]]:
    """Return the files by the spelling of their names, with and without the extension."""
    index = collections.defaultdict(list)
    for name in names:
        key = _portable_name(name) if with_folders else _portable_name(name).rpartition("/")[2]
        index[spell(key)].append(name)
        index[spell(splitext(key)[0])].append(name)
    return index


def _other_names(row: CaptionRow) -> Iterator[str]:
    yield _plain_spaces(_portable_name(row.name))
    if re.fullmatch(r"\d{1,9}", row.start):
        start = int(row.start)
        for pattern in _YOUTUBE_NAMES:
            name = pattern.format(id=row.name, start=start, start_ms=1000 * start, end=start + 10)
            yield from (name, f"Y{name}")  # AudioSet's tools put a Y first, since an id may begin with a hyphen.
    if row.audiocap_id:
        yield row.audiocap_id
