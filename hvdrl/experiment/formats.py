"""A report as a table. Names stay text in each."""

import math
import re
from collections.abc import Callable

import pandas as pd
from tabulate import tabulate

from hvdrl.experiment import frames
from hvdrl.experiment.results import Results, Row

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "-": "-{}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
_MOST_SHOWN = 8


def as_text(results: Results) -> str:
    """For a terminal."""
    return "\n".join([_table(_cells(results, visible), "plain"), *map(visible, results.notes)]) + "\n"


def as_markdown(results: Results) -> str:
    """With the notes below it."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", visible(text))

    return "\n\n".join([_table(_cells(results, escaped), "github"), *map(escaped, results.notes)]) + "\n"


def as_latex(results: Results) -> str:
    """A `tabular` that needs no package. The notes are comments."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in visible(text))

    cells = _cells(results, escaped, number=lambda text: f"${text}$")
    table = _table(
        cells,
        "latex_raw",
        colalign=["left"] * len(results.names) + ["right"] * (len(cells[0]) - len(results.names)),
    )
    return "\n".join([table, *(f"% {visible(note)}" for note in results.notes)]) + "\n"


def as_csv(frame: pd.DataFrame) -> str:
    """With all digits. A name that a spreadsheet would take for a formula gets an apostrophe before it."""

    def guarded(text: object) -> object:
        if not isinstance(text, str) or re.fullmatch(r"[+-]?[\d.]+([eE][+-]?\d+)?", text):
            return text
        return "'" + text if re.match(r"\s*[=+@-]", text) else text

    texts = frame.select_dtypes(exclude=["number", "bool"])
    safe = {
        name: cells.map({each: guarded(each) for each in cells.unique()}) for name, cells in texts.items()
    }
    whole = pd.DataFrame({guarded(name): safe.get(name, cells) for name, cells in frame.items()})
    return str(whole.to_csv(index=False, lineterminator="\n"))


TABLES: dict[str, tuple[str, Callable[[Results], str]]] = {
    "text": (".txt", as_text),
    "csv": (".csv", lambda results: as_csv(frames.table(results))),
    "markdown": (".md", as_markdown),
    "latex": (".tex", as_latex),
}


def visible(text: str) -> str:
    """With an escape for each character that would not show."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def _table(cells: list[list[str]], form: str, colalign: list[str] | None = None) -> str:
    return tabulate(cells, "firstrow", form, disable_numparse=True, colalign=colalign)


def _cells(
    results: Results, text: Callable[[str], str], number: Callable[[str], str] = str
) -> list[list[str]]:
    """A row with too few runs for an interval shows their scores. A column that no row needs is left out."""
    scores = [abs(float(row.score.value)) for row in results.rows if row.score]
    digits = max(0, 3 - math.floor(math.log10(max(scores, default=0) or 1)))

    def shown(value: float) -> str:
        return number(f"{value:.{digits}f}")

    def of(row: Row) -> list[str]:
        count, own = len(row.samples), sorted(sample.score for sample in row.samples)
        cells = [str(count) + f" of {row.runs}" * (count != row.runs), "", "", ""]
        if row.score:
            value, low, high = map(float, row.score)
            cells[1] = shown(value)
            if not math.isnan(low):
                cells[2] = f"{shown(low)} to {shown(high)}"
            else:
                cells[3] = (
                    ", ".join(map(shown, own))
                    if count <= _MOST_SHOWN
                    else f"{shown(own[0])} ... {shown(own[-1])}"
                )
        return [*cells, str(sum(sample.trace.chain.resumed for sample in row.samples) or "")]

    header = ["runs", f"IQM of {results.title}", "95% interval", "each run", "resumed"]
    rows = list(map(of, results.rows))
    used = [place for place in range(len(header)) if place < 2 or any(row[place] for row in rows)]
    return [
        list(map(text, [*results.names, *(header[place] for place in used)])),
        *(
            [*map(text, row.settings), *(own[place] for place in used)]
            for row, own in zip(results.rows, rows, strict=True)
        ),
    ]
