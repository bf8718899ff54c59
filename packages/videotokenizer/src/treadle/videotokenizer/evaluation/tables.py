"""A report as a table, with a row for each file and one for all of them."""

import csv
from pathlib import Path
from typing import Any

from treadle.checkpointing import atomic_output

_SCORES = (
    *("psnr", "frame_psnr", "ssim", "flicker", "perceptual"),
    *("lpips", "frechet_distance", "codebook_usage", "perplexity"),
)
_DETAILS = ("lpips_network", "embedder", "embeddings", "frames", "height", "width", "frames_left_out")


def score_columns(report: dict[str, Any]) -> list[str]:
    """Return the names of the scores that were measured."""
    return [name for name in _SCORES if name in report]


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
    with atomic_output(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *([_cell(row.get(name)) for name in columns] for row in rows)])


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
