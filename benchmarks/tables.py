"""Prints results as Markdown tables, ready for the docs."""

from collections.abc import Sequence

import numpy as np
from tabulate import tabulate


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n", tabulate(rows, header, "github", disable_numparse=True), sep="\n", flush=True)


def spread(values: Sequence[float] | np.ndarray, digits: int = 2) -> str:
    """The median, then the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
