"""Chooses a report's metric, groups its runs, and scores each group."""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdrl.errors import HvdrlError
from hvdrl.experiment import statistics
from hvdrl.experiment.statistics import Estimate
from hvdrl.report.history import Curve, Found
from hvdrl.report.parent import TRIAL

_SWEPT, _SEED = "sweep.", "sweep.seed"
# From the most telling kind of metric to the least.
_RETURNS = (
    r"(eval|test).*(return|reward|score)|^(environment|evaluation)$",
    r"^(?!hvdrl/).*(return|reward|score|rew_mean)",
    r"^hvdrl/episode_return$",
)
_LISTED = 30


class Row(NamedTuple):
    """The runs that share some settings."""

    settings: tuple[str, ...]
    runs: int
    scored: int
    score: Estimate | None
    curve: tuple[np.ndarray, Estimate] | None


class Results(NamedTuple):
    """`notes` say where a rule has left something out."""

    metric: str
    axis: str
    names: list[str]
    rows: list[Row]
    notes: list[str]


class Request(NamedTuple):
    """What the user has asked of a report."""

    group_by: Sequence[str] = ()
    tasks: str | None = None
    axis: str = "steps"
    last: int = 1


def choose_metric(runs: Sequence[Found], wanted: str | None) -> str:
    """Without a name, the one metric that looks like a return."""
    known = sorted({name for run in runs for name in run.metrics})
    for pattern in _RETURNS if wanted is None else (f"^{re.escape(wanted)}$",):
        found = [name for name in known if re.search(pattern, name, re.IGNORECASE)]
        if wanted in found or len(found) == 1:
            return wanted if wanted in found else found[0]
        if found:
            raise HvdrlError(f"Several metrics could be meant: {', '.join(found)}. Choose one with --metric.")
    own = [name for name in known if not name.startswith(("hvdrl/", "system/"))] or known
    near = difflib.get_close_matches(wanted or "", known, 1)
    listed = f"They have: {', '.join(own[:_LISTED])}." if own else "They have none; hvdrl.log() records one."
    problem = (
        f"No run has the metric {wanted!r}." if wanted else "No metric looks like a return, so give --metric."
    )
    raise HvdrlError(f"{problem} {f'Did you mean {near[0]!r}?' if near else listed}")


def usable(runs: Sequence[Found], metric: str) -> tuple[list[Found], list[str]]:
    """Those that have finished and have the metric, with a note on the others. A parent is neither."""
    parents = {run.tags.get("mlflow.parentRunId") for run in runs}
    leaves = [run for run in runs if run.id not in parents]
    notes = _note(
        [run for run in leaves if run.status != "FINISHED"], "Left out, since they have not finished"
    )
    finished = [run for run in leaves if run.status == "FINISHED"]
    notes += _note(
        [run for run in finished if metric not in run.metrics], f"Left out, since they lack {metric}"
    )
    if not (chosen := [run for run in finished if metric in run.metrics]):
        raise HvdrlError(
            f"No run that has finished has the metric {metric!r}. Run the sweep again to finish its trials."
        )
    return chosen, notes


def summarise(runs: Sequence[Found], curves: Sequence[Curve], metric: str, request: Request) -> Results:
    """A run's score is the mean of its last points."""
    task = _param(runs, request.tasks) if request.tasks else None
    swept = sorted({name for run in runs for name in run.params if name.startswith(_SWEPT)} - {_SEED, task})
    names = [_param(runs, name) for name in request.group_by] or swept
    trials = [run.tags[TRIAL] for run in runs if TRIAL in run.tags]
    apart = len(set(trials)) < len(trials) and len({run.tags.get("hvdrl.sweep") for run in runs}) == 1
    groups: dict[tuple[str, ...], list[tuple[Found, Curve]]] = defaultdict(list)
    for run, curve in zip(runs, curves, strict=True):
        groups[(*(run.params.get(name, "") for name in names), *[run.name] * apart)].append((run, curve))
    rows, broken, uneven = [], [], []
    for settings in sorted(groups, key=lambda settings: list(map(_order, settings))):
        tasks: dict[str, list[Curve]] = defaultdict(list)
        for run, curve in groups[settings]:
            if np.isfinite(curve.values[-request.last :]).all():
                tasks[run.params.get(task or "", "")].append(curve)
            else:
                broken.append(run)
        rows.append(_row(settings, len(groups[settings]), list(tasks.values()), request))
    ends = [curve.steps[-1] for curve in curves]
    if min(ends) < 0.99 * max(ends):
        uneven = [
            f"The runs end between steps {min(ends):,.0f} and {max(ends):,.0f}. Each is scored at its own end, and a "
            "curve ends with its shortest run."
        ]
    shown = [name.removeprefix(_SWEPT) for name in names] + ["training"] * apart
    notes = _note(broken, "Left out, since they end in NaN or infinity, which flatters the rest") + uneven
    return Results(metric, request.axis, shown, rows, notes)


def _row(settings: tuple[str, ...], count: int, tasks: list[list[Curve]], request: Request) -> Row:
    if not tasks:
        return Row(settings, count, 0, None, None)
    scores = [np.sort([curve.values[-request.last :].mean() for curve in runs]) for runs in tasks]
    curves = [[_finite(curve, request.axis) for curve in runs] for runs in tasks]
    return Row(settings, count, sum(map(len, tasks)), statistics.estimate(scores), statistics.band(curves))


def _finite(curve: Curve, axis: str) -> tuple[np.ndarray, np.ndarray]:
    kept = np.isfinite(curve.values)
    return (curve.steps if axis == "steps" else np.maximum.accumulate(curve.seconds))[kept], curve.values[
        kept
    ]


def _param(runs: Sequence[Found], name: str) -> str:
    known = sorted({known for run in runs for known in run.params})
    if found := [each for each in (_SWEPT + name, name) if each in known]:
        return found[0]
    near = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(name, known, 3)
    raise HvdrlError(f"No run has the param {name!r}.{f' Did you mean {near[0]!r}?' if near else ''}")


def _order(value: str) -> tuple[int, float, str]:
    try:
        return 0, float(value), value
    except ValueError:
        return 1, 0, value


def _note(runs: Sequence[Found], text: str) -> list[str]:
    names = "; ".join(run.name for run in runs[:5]) + f"; and {len(runs) - 5} more" * (len(runs) > 5)
    return [f"{text}: {names}."] if runs else []
