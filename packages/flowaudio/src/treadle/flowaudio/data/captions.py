"""Read caption tables (CSV, TSV, JSON Lines) as people save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

# In order of preference, spelt as `_column_name` leaves them. A file name is a surer key than a bare "id".
ID_COLUMNS = ("filename", "file", "filepath", "path", "id", "videoid", "audioid", "clipid", "youtubeid", "name",
              "video", "audio", "clip")  # fmt: skip
CAPTION_COLUMNS = ("caption", "captions", "caption1", "text", "prompt", "description", "label")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Caption:
    """One row of a table. `id` is always text, so `007` keeps its zeros."""

    id: str
    text: str
    line: int


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, without its byte-order mark and with plain line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.object[error.start]:#04x} at offset {error.start}). "
            "Save it as UTF-8; spreadsheets call that 'CSV UTF-8'."
        ) from None


def read_captions(path: Path) -> list[Caption]:
    """Return the rows of a table that have a caption, with runs of white space collapsed."""
    text = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    captions = []
    for line, name, caption in _json_rows(path, text) if is_json else _table_rows(path, text):
        caption = " ".join(caption.split())
        if caption and not name.strip():
            raise ValueError(f"{path}, line {line}: the caption {caption!r} has no file name or id.")
        if caption:
            captions.append(Caption(name.strip(), caption, line))
    return captions


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _find_columns(header: Sequence[str]) -> tuple[int, int] | None:
    """Return the positions of the id and of the caption, if this row names both."""
    names = [_column_name(cell) for cell in header]
    ids = [names.index(name) for name in ID_COLUMNS if name in names]
    captions = [names.index(name) for name in CAPTION_COLUMNS if name in names]
    return (ids[0], captions[0]) if ids and captions else None


def _find_header(path: Path, text: str) -> tuple[int, str, list[str], tuple[int, int]]:
    """Return the header's line number, separator, cells and columns. Whatever stands above it is a title."""
    filled = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    for (number, line), separator in itertools.product(itertools.islice(filled, _MAX_TITLE_ROWS), _SEPARATORS):
        header = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
        if columns := _find_columns(header):
            return number, separator, header, columns
    raise ValueError(
        f"{path} has no header that names a file column (such as 'file' or 'id') and a caption column "
        "(such as 'caption' or 'label'). Start it with the line: file,caption"
    )


def _table_rows(path: Path, text: str) -> Iterator[tuple[int, str, str]]:
    header_line, separator, header, (id_column, caption_column) = _find_header(path, text)
    body = (line.rstrip(" \n") + "\n" for line in itertools.islice(io.StringIO(text), header_line, None))
    # Strict, because a quotation mark that is never closed would otherwise swallow all the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    width = max(position for position, cell in enumerate(header, 1) if cell.strip())
    line = header_line + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                raise ValueError(
                    f"{path}, line {line}: more cells than the header's {width}. "
                    f"Put quotation marks around a caption that contains {separator!r}."
                )
            if row != header:
                cells = row + [""] * width
                yield line, cells[id_column], cells[caption_column]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Check the quotation marks in this row.") from None


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: {error.msg}. Each line must be one JSON object.") from None
        columns = _find_columns(list(record)) if isinstance(record, dict) else None
        if columns is None:
            raise ValueError(f'{path}, line {number}: expected an object like {{"file": "a.wav", "caption": "rain"}}.')
        name, caption = (list(record.values())[column] for column in columns)
        if not isinstance(name, str) or not isinstance(caption, str | None):
            raise ValueError(f"{path}, line {number}: the file and the caption must each be one piece of text.")
        yield number, name, caption or ""
