"""Scores as a table on stdout."""

from collections.abc import Mapping, Sequence


def print_table(header: Sequence[str], rows: Mapping[str, Sequence[float | None]], *, digits: int) -> None:
    lines = [header, *([name, *("-" if x is None else f"{x:.{digits}f}" for x in row)] for name, row in rows.items())]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print(f"  {name:<{first}}", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), sep="  ")
