"""A report as a table, with a row for each file and one for all of them."""

import csv
import os
import re
from pathlib import Path
from typing import Any

from treadle import checkpointing

_SCORES = (
    *("psnr", "frame_psnr", "ssim", "flicker", "perceptual"),
    *("lpips", "frechet_distance", "codebook_usage", "perplexity"),
)
_DETAILS = ("lpips_network", "embedder", "embeddings", "frames", "height", "width", "frames_left_out", "reconstruction")
# Where a cell may begin: spreadsheets also split at semicolons or tabs, as their language has it.
_BEFORE_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=\s*[=+@-])")


def score_columns(report: dict[str, Any]) -> list[str]:
    """Return the names of the scores that were measured."""
    return [name for name in _SCORES if name in report]


def check_csv(path: Path) -> None:
    """Refuse, before the work, a file that could not be written, or that is the user's own, such as their captions."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ValueError(f"--csv needs the name of a .csv file, not {path}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {folder} is not a folder that you may write in.")
    if path.is_file():
        with path.open("rb") as file:
            header = file.readline()
        if header and b"frame_psnr" not in header:
            raise FileExistsError(f"--csv would replace {path}, which holds no report. Choose another name.")


def write_csv(report: dict[str, Any], path: Path) -> None:
    """Write the files' rows, those of the skipped files with the reason, and `overall` with the protocol."""
    protocol = {f"protocol.{key}": text for key, text in report["protocol"].items()}
    rows = [
        *({**scores, "file": name} for name, scores in report["files"].items()),
        *({"file": name, "skipped": reason} for name, reason in report["skipped"].items()),
        {**report, **protocol, "file": "overall", "skipped": None},
    ]
    details = [name for name in _DETAILS if any(name in row for row in rows)]
    columns = ["file", *score_columns(report), *details, "skipped", *protocol]
    with checkpointing.atomic_output(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *([_cell(row.get(name)) for name in columns] for row in rows)])


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return _BEFORE_FORMULA.sub("'", value) if isinstance(value, str) else value
