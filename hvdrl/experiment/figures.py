"""A report's pictures. Names stay text in them."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from hvdrl.errors import HvdrlError
from hvdrl.experiment import statistics
from hvdrl.experiment.formats import visible
from hvdrl.experiment.results import Results, Row

_SUFFIXES = (".png", ".pdf", ".svg")
# Okabe and Ito's colours, which the colour-blind can tell apart. The dashes do the same in grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, type 3.
    "svg.hashsalt": "hvdrl",
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.4,
}
_WIDTH, _PANEL_HEIGHT, _LINE_HEIGHT, _LETTER = 7.0, 2.3, 0.2, 0.07
_MOST_IN_LEGEND, _MOST_MARKS = 28, 12


class Style(NamedTuple):
    """`names` has new names for rows, for settings' values or for tasks. The size is in inches."""

    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    names: Mapping[str, str] = {}
    size: tuple[float, float] | None = None

    def require_known(self, every: Sequence[Results]) -> None:
        known = {task: None for results in every for task in results.tasks if task}
        known |= {
            name: None for each in every for row in each.rows for name in (*row.settings, each.label(row))
        }
        for name in (name for name in self.names if name not in known):
            raise HvdrlError(
                f"There is no row, value or task {name!r} to rename. There are: {', '.join(known)}."
            )

    def name(self, results: Results, row: Row) -> str:
        """A value is shown with its setting's name, unless it is a word that needs none."""
        parts = [
            self.names.get(
                value, value if len(row.settings) == 1 and value[:1].isalpha() else f"{name}={value}"
            )
            for name, value in zip(results.names, row.settings, strict=True)
        ]
        return visible(self.names.get(results.label(row), ", ".join(parts) or "all runs"))


def draw(results: Results, style: Style, stem: Path) -> list[Path]:
    """The curves, in a panel for each task, and then the scores."""
    panels: list[str | None] = [*results.tasks, *[None] * any(None in row.bands for row in results.rows)]
    count = len(panels) + 1
    columns = 2 if count in (2, 4) else 3 if count <= 9 else 4
    height = max(_PANEL_HEIGHT + 0.4 * (count == 2), min(30, _LINE_HEIGHT * len(results.rows)))
    with _figure(results, style, stem, (math.ceil(count / columns), columns), height) as axes:
        for place, task in enumerate(panels):
            _curves(axes[place], results, style, task)
            axes[place].set_ylabel(_wrapped(style.ylabel or results.title) if place % columns == 0 else "")
        _scores(axes[len(panels)], results, style)
        for unused in axes[count:]:
            unused.remove()
    return _files(stem)


def draw_comparison(results: Results, style: Style, stem: Path) -> list[Path]:
    """The performance profiles, and the best row's chance to beat each other."""
    best, *others = results.ranked()
    height = max(_PANEL_HEIGHT + 0.4, min(30, _LINE_HEIGHT * len(others)))
    with _figure(results, style, stem, (1, 2), height) as (profiles, chances):
        for row, thresholds, (share, low, high) in results.profiles():
            look = _look(results, row)
            profiles.step(thresholds, share, where="post", **look)
            profiles.fill_between(
                thresholds, low, high, step="post", color=look["color"], alpha=0.12, linewidth=0
            )
        profiles.set(xlabel=_wrapped(style.ylabel or results.title), ylabel="share of runs above this score")
        for place, row in enumerate(others):
            _interval(chances, place, results.improvement(best, row), _look(results, row)["color"])
        chances.axvline(0.5, color="0.6", linewidth=0.8, linestyle=":")
        chances.set(
            xlabel=_wrapped(f"probability that {style.name(results, best)} is better"), xlim=(-0.02, 1.02)
        )
        _name_rows(chances, [style.name(results, row) for row in others])
    return _files(stem)


@contextmanager
def _figure(
    results: Results, style: Style, stem: Path, shape: tuple[int, int], height: float
) -> Iterator[Any]:
    shown = results.rows if 1 < len(results.rows) <= _MOST_IN_LEGEND else []
    names = [style.name(results, row) for row in shown]
    width = style.size[0] if style.size else _WIDTH
    columns = max(1, min(len(names), int(width / (0.6 + _LETTER * max(map(len, names), default=0)))))
    extra = _LINE_HEIGHT * (math.ceil(len(names) / columns) + bool(style.title))
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=style.size or (width, shape[0] * height + extra), layout="constrained")
        yield list(np.ravel(figure.subplots(*shape)))
        if names:
            lines = [Line2D([], [], **_look(results, row)) for row in shown]
            figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
        if style.title:
            figure.suptitle(style.title, fontsize=10)
        for path in _files(stem):
            figure.savefig(path, dpi=200)


def _curves(axes: Any, results: Results, style: Style, task: str | None) -> None:
    """With too few runs for a band, each run has a thin line."""
    for row in results.rows:
        look = _look(results, row)
        places, (middle, low, high) = row.bands.get(task, (np.empty(0), np.empty((3, 0))))
        axes.plot(places, middle, marker="o" * (len(places) == 1), markersize=4, **look)
        axes.fill_between(places, low, high, color=look["color"], alpha=0.18, linewidth=0)
        for x, y in (s.line for s in row.samples if s.task == task and np.isnan(low).all()):
            grid = (
                x if len(x) <= statistics.CURVE_POINTS else np.linspace(x[0], x[-1], statistics.CURVE_POINTS)
            )
            axes.plot(grid, statistics.on_grid(grid, x, y), color=look["color"], alpha=0.4, linewidth=0.5)
    by_steps = results.request.axis == "steps"
    changes = {(change.step if by_steps else change.seconds): change.name for change in results.changes(task)}
    for number, (place, name) in enumerate(changes.items() if len(changes) <= _MOST_MARKS else ()):
        axes.axvline(place, color="0.4", linewidth=0.8, linestyle=":", zorder=0)
        if name and name not in list(changes.values())[:number]:
            where = ("data", "axes fraction")
            axes.annotate(name, (place, 0), (3, 3), xycoords=where, textcoords="offset points", color="0.3")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=by_steps, steps=[1, 2, 2.5, 4, 5, 10]))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(style.xlabel or ("step" if by_steps else "seconds"))
    axes.set_title("all tasks" if task is None else _wrapped(style.names.get(task, task), 26))
    axes.grid(alpha=0.25, linewidth=0.5)


def _scores(axes: Any, results: Results, style: Style) -> None:
    """Below each interval are the runs. One that was resumed is a cross."""
    for place, row in enumerate(results.rows):
        colour = _look(results, row)["color"]
        if not row.score:
            axes.annotate(
                "not ranked", (0.03, place), xycoords=("axes fraction", "data"), color="0.4", va="center"
            )
            continue
        _interval(axes, place, row.score, colour)
        for resumed, marker in ((False, "."), (True, "x")):
            scores = [sample.score for sample in row.samples if sample.trace.chain.resumed == resumed]
            axes.plot(scores, [place + 0.2] * len(scores), marker, color=colour, alpha=0.6, markersize=4)
    axes.set_xlabel(_wrapped(f"final {style.ylabel or results.title}"))
    axes.set_title("IQM and runs" * bool(results.request.tasks))
    _name_rows(axes, [style.name(results, row) for row in results.rows])


def _interval(axes: Any, place: int, found: statistics.Estimate, colour: str) -> None:
    axes.plot(
        [found.low, found.high], [place] * 2, color=colour, linewidth=4, alpha=0.45, solid_capstyle="butt"
    )
    axes.plot(found.value, place, "D", color=colour, markersize=4.5)


def _name_rows(axes: Any, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [textwrap.fill(name, 24, max_lines=3) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 4, 5, 10]))
    axes.grid(axis="x", alpha=0.25, linewidth=0.5)


def _look(results: Results, row: Row) -> dict[str, Any]:
    place = next(place for place, other in enumerate(results.rows) if other is row)
    return {"color": _COLOURS[place % len(_COLOURS)], "linestyle": _DASHES[place % len(_DASHES)]}


def _wrapped(text: str, width: int = 32) -> str:
    return textwrap.fill(visible(text), width, max_lines=3)


def _files(stem: Path) -> list[Path]:
    return [stem.with_suffix(suffix) for suffix in _SUFFIXES]
