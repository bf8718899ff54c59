"""Reading tables (CSV, TSV, JSON, JSON Lines) as people save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

Row = tuple[str, dict[str, str]]  # A row's place, such as "line 3", and its cells by column name.

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 20


def read_text(path: Path, data: bytes | None = None) -> str:
    """Return the text of a UTF-8 file, without its byte-order mark and with Unix line ends.

    Args:
        path: The file to read. With `data`, it only names the file in errors.
        data: The content of a file that is not on disk, such as a member of a tar.

    Raises:
        ValueError: If the file is not UTF-8 text.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(path.read_bytes() if data is None else data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        problem = f"byte {error.object[error.start]:#04x} at offset {error.start}"
    else:
        if "\0" not in text:
            return text
        problem = "it has zero bytes"
    raise ValueError(f"{path} is not UTF-8 text ({problem}). Save it as UTF-8; spreadsheets call that 'CSV UTF-8'.")


def read_table(
    path: Path,
    is_header: Callable[[list[str]], bool],
    *,
    header_hint: str,
    default_header: Callable[[str], str | None] = lambda first_line: None,
    lists: Collection[str] = (),
) -> Iterator[Row]:
    """Yield the rows of a CSV, TSV, JSON or JSON Lines table, as spreadsheets and people save them.

    The separator is detected, and empty rows are skipped. Cells are stripped and stay text, so `007` keeps its zeros.
    Column names keep only their letters and digits, in lower case, so "File Name" becomes "filename".

    Args:
        path: The table, as UTF-8 text.
        is_header: Tells whether a row with these column names is the header. Rows above the header are skipped as
            titles. In JSON, the keys of every object must pass this test.
        header_hint: A sentence that ends the error message if no row is the header.
        default_header: Takes the table's first line. It returns a header line for a known table that is published
            without one, and otherwise None.
        lists: The columns whose JSON lists are spread over the columns NAME, NAME2 and so on. Other lists are joined
            with commas.

    Yields:
        `(place, cells)`, where `place` is text such as "line 3", and `cells` maps column names to text.

    Raises:
        ValueError: If the table has no header, or a row cannot be parsed.
    """
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = _json_rows(path, text, is_header, header_hint, lists)
    elif header := default_header(text.lstrip().partition("\n")[0]):
        rows = _separated_rows(path, f"{header}\n{text}", is_header, header_hint, first_line=0)
    else:
        rows = _separated_rows(path, text, is_header, header_hint, first_line=1)
    for place, cells in rows:
        if any(cell.strip() for cell in cells.values()):
            yield place, {name: cell.strip() for name, cell in cells.items()}


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _separated_rows(
    path: Path, text: str, is_header: Callable[[list[str]], bool], hint: str, *, first_line: int
) -> Iterator[Row]:
    filled = ((number, line) for number, line in enumerate(io.StringIO(text), first_line) if line.strip())
    for (header_line, line), separator in itertools.product(itertools.islice(filled, _MAX_TITLE_ROWS), _SEPARATORS):  # noqa: B007
        header = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
        names = [_column_name(cell) for cell in header]
        if any(names) and is_header([name for name in names if name]):
            break
    else:
        raise ValueError(f"{path} has no header row that names its columns. {hint}")
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise ValueError(f"{path}, line {header_line}: two columns are called {twice!r}. Rename one.")
    width = max(position for position, name in enumerate(names, 1) if name)

    body = (
        line.rstrip(" \n") + "\n" for line in itertools.islice(io.StringIO(text), header_line + 1 - first_line, None)
    )
    # Strict, because a quotation mark that is never closed would otherwise swallow all the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    number = header_line + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                raise ValueError(
                    f"{path}, line {number}: more cells than the header's {width}. "
                    f"Put quotation marks around text that contains {separator!r}."
                )
            if row != header:
                yield (
                    f"line {number}",
                    {name: cell for name, cell in itertools.zip_longest(names, row, fillvalue="") if name},
                )
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: {error}. Check the quotation marks in this row.") from None


def _json_rows(
    path: Path, text: str, is_header: Callable[[list[str]], bool], hint: str, lists: Collection[str]
) -> Iterator[Row]:
    for place, record in _json_records(text):
        if not isinstance(record, dict):
            raise ValueError(f"{path}, {place} is not a JSON object. Give valid JSON, or a whole object on each line.")
        cells = json_cells(record, lists)
        if not is_header(list(cells)):
            raise ValueError(f"{path}, {place} has the keys {', '.join(record)}. {hint}")
        yield place, cells


def json_cells(record: Mapping[str, object], lists: Collection[str]) -> dict[str, str]:
    """Return a JSON object as the cells of a row. See `read_table` for their names and for `lists`."""
    cells: dict[str, str] = {}
    for key, value in record.items():
        if (name := _column_name(key)) in lists and isinstance(value, list) and value:
            value, *more = value
            cells |= {f"{name}{number}": _as_cell(item) for number, item in enumerate(more, 2)}
        cells[name] = _as_cell(value)
    return cells


def _json_records(text: str) -> Iterator[tuple[str, object]]:
    """Yield the entries of one JSON list, which may be an object's "data", or else the value on each line."""
    whole = parse_json(text)
    entries = whole.get("data") if isinstance(whole, dict) else whole
    if isinstance(entries, list) and any(isinstance(entry, dict) for entry in entries):
        yield from ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))
    else:
        lines = enumerate(io.StringIO(text), 1)
        yield from ((f"line {number}", parse_json(line)) for number, line in lines if line.strip())


def parse_json(text: str) -> Any:
    """Return a JSON value with its numbers as text, or None if it is not valid."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda name: None)
    except (json.JSONDecodeError, RecursionError):
        return None


def _as_cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_cell, value))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
