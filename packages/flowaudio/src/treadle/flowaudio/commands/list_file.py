"""The list file of `flowaudio generate`: a table with a row for each sound. Imports no torch."""

import difflib
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from treadle.flowaudio.generation.request import GenerationRequest, check_seed
from treadle.videotokenizer.video import read_table

log = logging.getLogger(__name__)

# Each column, and its names as `read_table` spells them.
COLUMNS = {
    "video": ("video", "image", "file", "filename", "path"),
    "prompt": ("prompt", "caption", "text"),
    "negative_prompt": ("negativeprompt", "negative"),
    "duration": ("duration", "durations", "seconds"),
    "seed": ("seed",),
    "output": ("output", "out"),
}
_MEANINGS = {name: column for column, names in COLUMNS.items() for name in names}
_SUBJECTS = {*COLUMNS["video"], *COLUMNS["prompt"]}  # A header has at least one of these.
_HINT = "Start it with a line such as: video,prompt,output"


@dataclass(frozen=True)
class RequestedSound:
    """One sound that `flowaudio generate` is to make, and the file that it goes to."""

    request: GenerationRequest
    seed: int
    output: Path
    own_columns: frozenset[str] = field(default=frozenset(), compare=False)  # Those that its row of a list fills.


def read_list_file(path: Path, defaults: RequestedSound) -> list[RequestedSound]:
    """Return the sound that each row asks for. `defaults` fills empty cells, and its `output` is the folder for all.

    Videos are relative to the list. A row that names no output gets its video's name, or its number, as `.flac`.
    """
    table = read_table(path, lambda names: not _SUBJECTS.isdisjoint(names), header_hint=_HINT)
    # The end of a code block, from a list that was pasted out of a web page.
    rows = [(place, row) for place, row in table if "".join(row.values()) != "```"]
    if not rows:
        raise ValueError(f"{path} has no rows under its header.")
    for name in sorted({name for _, row in rows for name in row if name and name not in _MEANINGS}):
        if nearest := difflib.get_close_matches(name, _MEANINGS, n=1, cutoff=0.75):
            raise ValueError(f"{path} has a column {name!r}. Did you mean {_MEANINGS[nearest[0]]!r}?")
        log.warning("%s: the column %r is not used. Those are %s.", path, name, ", ".join(COLUMNS))
    requested = []
    for number, (place, row) in enumerate(rows, 1):
        try:
            requested.append(_read_row(row, number, path.parent, defaults))
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}") from None
    return requested


def _read_row(row: dict[str, str], number: int, folder: Path, defaults: RequestedSound) -> RequestedSound:
    cells: dict[str, str] = {}
    for name, cell in row.items():
        if name in _MEANINGS and (text := cell.strip()) and cells.setdefault(_MEANINGS[name], text) != text:
            raise ValueError(f"two columns give the {_MEANINGS[name]}: {cells[_MEANINGS[name]]!r} and {text!r}.")
    if "video" not in cells and "prompt" not in cells:
        raise ValueError("the row has neither a video nor a prompt.")
    for name in cells.keys() & {"prompt", "negative_prompt"}:  # As for captions: web pages leave no-break spaces.
        cells[name] = " ".join(cells[name].split())
    if not cells.keys() & {"video", "output"} and re.fullmatch(r"(grand )?(total|sum)s?:?", cells["prompt"].lower()):
        raise ValueError(f"{cells['prompt']!r} may be a spreadsheet's sum. Remove the row, or give it an output.")
    video = folder / _path(cells["video"]).expanduser() if "video" in cells else None
    if video is not None and not video.exists():
        raise ValueError(f"there is no file {video}.")
    request = replace(
        defaults.request,
        video=video,
        prompt=cells.get("prompt", defaults.request.prompt),
        negative_prompt=cells.get("negative_prompt", defaults.request.negative_prompt),
        duration_s=_seconds(cells["duration"]) if "duration" in cells else defaults.request.duration_s,
    )
    output = _path(cells.get("output", f"{video.stem if video else f'{number:04d}'}.flac"))
    if output.is_absolute() or ".." in output.parts:
        raise ValueError(f"the output {output} must be a name inside the output folder.")
    seed = _seed(cells["seed"]) if "seed" in cells else defaults.seed
    return RequestedSound(request, seed, defaults.output / output, frozenset(cells))


def _path(cell: str) -> Path:
    return Path(cell.replace("\\", "/"))  # As Windows writes it.


def _seconds(cell: str) -> float:
    # A comma before three digits might separate thousands, so only one or two are taken as decimals.
    if not (match := re.fullmatch(r"((?:\d*\.\d+|\d+(?:,\d\d?)?)(?:[eE][+-]?\d+)?)\s*s?", cell)):
        raise ValueError(f"the duration {cell!r} is not a number of seconds, such as 2.5.")
    return float(match[1].replace(",", "."))


def _seed(cell: str) -> int:
    if not (match := re.fullmatch(r"(\d+)(?:[.,]00?)?", cell)):
        raise ValueError(f"the seed {cell!r} is not a whole number, such as 42.")
    check_seed(int(match[1]))
    return int(match[1])
