"""Prints results as Markdown tables, ready for the docs."""

from collections.abc import Sequence

import numpy as np


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    print(f"\n{title}\n", *(f"| {line} |" for line in lines), sep="\n", flush=True)


def spread(values: Sequence[float] | np.ndarray, digits: int = 2) -> str:
    """The median, then the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
