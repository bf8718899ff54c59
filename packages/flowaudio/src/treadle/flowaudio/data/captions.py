"""Read a table of captions."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from treadle.flowaudio.data.tables import read_table

# In order of preference. A file name is a surer key than a bare "id".
_ID_COLUMNS = ("filename", "file", "filepath", "path", "videoid", "audioid", "clipid", "youtubeid", "id", "name",
               "video", "audio", "clip")  # fmt: skip
_CAPTION_COLUMNS = ("caption", "captions", "caption1", "text", "prompt", "description", "label")
_HINT = "It needs a column 'file' (or 'id') and a column 'caption' (or 'label')."


@dataclass(frozen=True)
class Caption:
    """One row of a caption table: the file that it names, its text, and its line number."""

    id: str
    text: str
    line: int


def read_captions(path: Path) -> list[Caption]:
    """Return the rows that have a caption, with runs of white space collapsed."""
    captions = []
    for line, cells in read_table(path, lambda names: len(_columns(names)) == 2, header_hint=_HINT):
        name, text = (cells[column] for column in _columns(cells))
        if text and not name:
            raise ValueError(f"{path}, line {line}: the caption {text!r} has no file name or id.")
        if text:
            captions.append(Caption(name, " ".join(text.split()), line))
    return captions


def _columns(names: Collection[str]) -> list[str]:
    """Return the names of the id column and of the caption column, leaving out any that the table lacks."""
    best = (next((name for name in known if name in names), None) for known in (_ID_COLUMNS, _CAPTION_COLUMNS))
    return [name for name in best if name]
