"""A report as a table and as a picture. Names stay text in each."""

import csv
import io
import math
import re
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

from hvdrl.experiment.results import Results, Row

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "-": "-{}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


def as_text(results: Results) -> str:
    """For a terminal."""
    return "\n".join([_table(_cells(results, _visible), "plain"), *map(_visible, results.notes)]) + "\n"


def as_markdown(results: Results) -> str:
    """With the notes below it."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", _visible(text))

    return "\n\n".join([_table(_cells(results, escaped), "github"), *map(escaped, results.notes)]) + "\n"


def as_latex(results: Results) -> str:
    """A `tabular` that needs no package. The notes are comments."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in _visible(text))

    cells = _cells(results, escaped, number=lambda text: f"${text}$")
    table = _table(cells, "latex_raw", colalign=["left"] * len(results.names) + ["right"] * 3)
    return "\n".join([table, *(f"% {_visible(note)}" for note in results.notes)]) + "\n"


def as_csv(results: Results) -> str:
    """With all digits. A name that a spreadsheet would take for a formula gets an apostrophe before it."""

    def guarded(text: str) -> str:
        is_number = re.fullmatch(r"[+-]?[\d.]+([eE][+-]?\d+)?", text)
        return "'" + text if re.match(r"\s*[=+@-]", text) and not is_number else text

    out = io.StringIO()
    table = csv.writer(out, lineterminator="\n")
    table.writerow([*map(guarded, results.names), "metric", "runs", "scored", "iqm", "low", "high"])
    for row in results.rows:
        numbers = ["" if math.isnan(value) else float(value) for value in row.score or [math.nan] * 3]
        table.writerow([*map(guarded, (*row.settings, results.metric)), row.runs, row.scored, *numbers])
    return out.getvalue()


TABLES = {
    "text": (".txt", as_text),
    "csv": (".csv", as_csv),
    "markdown": (".md", as_markdown),
    "latex": (".tex", as_latex),
}


def draw(results: Results, path: Path) -> None:
    """The curves with their bands, and beside them the scores with their intervals."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(11, max(4.0, min(40, 0.25 * len(results.rows)))), layout="constrained")
        curves, scores = figure.subplots(1, 2, width_ratios=[3, 2])
        for place, row in enumerate(results.rows):
            colour, dashes = f"C{place % 10}", ["-", "--", ":", "-."][place // 10 % 4]
            if row.curve:
                places, (middle, low, high) = row.curve
                curves.plot(places, middle, dashes, color=colour, marker="o" * (len(places) == 1))
                curves.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
            if row.score:
                scores.plot(row.score[1:], [place] * 2, dashes, color=colour, linewidth=3)
                scores.plot(row.score.value, place, "o", color=colour)
        metric = _visible(results.metric)
        curves.set(xlabel="step" if results.axis == "steps" else "seconds", ylabel=metric)
        scores.set(xlabel=f"final {metric}", ylim=(len(results.rows) - 0.5, -0.5))
        scores.set_yticks(range(len(results.rows)), [_label(results, row) for row in results.rows])
        figure.suptitle("Interquartile means, with 95% bootstrap intervals")
        figure.savefig(path, dpi=100)


def _table(cells: list[list[str]], form: str, colalign: list[str] | None = None) -> str:
    return tabulate(cells, "firstrow", form, disable_numparse=True, colalign=colalign)


def _label(results: Results, row: Row) -> str:
    text = " ".join(f"{name}={value}" for name, value in zip(results.names, row.settings, strict=True))
    return _visible(text or "all runs")[:60]


def _visible(text: str) -> str:
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def _cells(
    results: Results, text: Callable[[str], str], number: Callable[[str], str] = str
) -> list[list[str]]:
    scores = [abs(float(row.score.value)) for row in results.rows if row.score]
    digits = max(0, 3 - math.floor(math.log10(max(scores, default=0) or 1)))
    cells = [list(map(text, [*results.names, "runs", f"IQM of {results.metric}", "95% interval"]))]
    for row in results.rows:
        value, low, high = (number(f"{each:.{digits}f}") for each in row.score or [math.nan] * 3)
        has_interval = row.score and not math.isnan(row.score.low)
        runs = str(row.runs) if row.scored == row.runs else f"{row.scored} of {row.runs}"
        cells.append(
            [*map(text, row.settings), runs, value * bool(row.score), f"{low} to {high}" * bool(has_interval)]
        )
    return cells
