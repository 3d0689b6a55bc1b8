"""Groups a report's runs into rows, and scores each row."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdrl.base.credentials import HIDDEN, distinct_value
from hvdrl.errors import HvdrlError
from hvdrl.experiment import references, statistics
from hvdrl.experiment.chains import Chain, Change, Curves, Trace
from hvdrl.experiment.metrics import Metric
from hvdrl.experiment.statistics import Estimate
from hvdrl.report.names import spellings
from hvdrl.report.parent import SWEEP

_SWEPT, _SEED = "sweep.", "sweep.seed"
_THRESHOLDS = 101

Band = tuple[np.ndarray, Estimate]


class Request(NamedTuple):
    """What the user has asked of a report."""

    group_by: Sequence[str] = ()
    tasks: str | None = None
    axis: str = "steps"
    last: int = 1
    smooth: int = 1
    reference: references.Given | None = None


class Sample(NamedTuple):
    """One run of a row. With a reference, its curve and its score are normalised."""

    trace: Trace
    task: str
    score: float
    line: tuple[np.ndarray, np.ndarray]
    """The places and values that a figure shows."""


class Row(NamedTuple):
    """The runs that share some settings. One that lacks a task has no score."""

    settings: tuple[str, ...]
    runs: int
    samples: list[Sample]
    score: Estimate | None
    bands: dict[str | None, Band]
    """By task, and under None that of several tasks together."""

    def scores(self) -> list[np.ndarray]:
        """For each task."""
        return _scores(self.samples)


class Results(NamedTuple):
    """`notes` say where a rule has left something out."""

    metric: Metric
    request: Request
    names: list[str]
    tasks: list[str]
    rows: list[Row]
    notes: list[str]

    @property
    def title(self) -> str:
        return "normalised " * (self.request.reference is not None) + self.metric.name

    def ranked(self) -> list[Row]:
        """Those that have a score, from the best."""
        scores = {n: float(row.score.value) for n, row in enumerate(self.rows) if row.score}
        return [self.rows[n] for n in sorted(scores, key=lambda n: -self.metric.sign * scores[n])]

    def label(self, row: Row) -> str:
        return _label(self.names, row.settings)

    def changes(self, task: str | None) -> list[Change]:
        """Where phases begin in any row, as the median over its runs."""
        found = set()
        for row in self.rows:
            each = [s.trace.changes for s in row.samples if task in (None, s.task) and s.trace.changes]
            for alike in zip(*each, strict=False):
                step, seconds = np.median([change[:2] for change in alike], 0)
                found.add(Change(step, seconds, alike[0].name))
        return sorted(found)

    def improvement(self, first: Row, second: Row) -> Estimate:
        better, worse = (first, second)[:: self.metric.sign]
        return statistics.improvement(better.scores(), worse.scores())

    def profiles(self) -> Iterator[tuple[Row, np.ndarray, Estimate]]:
        """Each row's share of runs above each threshold. All scores are among the thresholds."""
        scores = np.array([sample.score for row in self.ranked() for sample in row.samples])
        if len(scores):
            margin = np.ptp(scores) / 20 or 1
            even = np.linspace(scores.min() - margin, scores.max() + margin, _THRESHOLDS)
            thresholds = np.union1d(even, scores if len(scores) <= 10 * _THRESHOLDS else [])
            yield from (
                (row, thresholds, statistics.profile(row.scores(), thresholds))
                for row in self.rows
                if row.score
            )


def summarise(chains: Sequence[Chain], curves: Curves, metric: Metric, request: Request) -> Results:
    """Of runs that have finished. A run's score is the mean of its last points."""
    every = [(chain, curves.trace(chain, metric.parts)) for chain in chains]
    traces = [trace for _, trace in every if trace]
    chosen = [trace.chain for trace in traces]
    task = _param(chosen, request.tasks) if request.tasks else None
    swept = {key for chain in chosen for key in chain.runs[0].params if key.startswith(_SWEPT)} - {
        _SEED,
        task,
    }
    keys = [_param(chosen, name) for name in request.group_by] or sorted(swept)
    trials = [(chain.runs[0].tags.get(SWEEP), chain.trial) for chain in chosen if chain.trial]
    apart = len(set(trials)) < len(trials)
    names = [key.removeprefix(_SWEPT) for key in keys] + ["training"] * apart
    tasks = sorted({_value(chain, task) for chain in chosen}, key=_order)
    ends = {} if request.reference is None else references.for_tasks(request.reference, tasks)
    groups: dict[tuple[str, ...], list[Sample | None]] = defaultdict(list)
    broken = []
    for trace in traces:
        chain, own = trace.chain, _value(trace.chain, task)
        training = ["+".join(run.name for run in chain.runs)] * apart
        sample = _sample(trace, own, ends.get(own, (0, 1)), request)
        groups[(*(_value(chain, key) for key in keys), *training)].append(sample)
        broken += [chain] * (sample is None)
    kept = {
        key: list(filter(None, groups[key])) for key in sorted(groups, key=lambda key: list(map(_order, key)))
    }
    whole = [samples for samples in kept.values() if len(_scores(samples)) == len(tasks)]
    even = len(tasks) == 1 or len({len(runs) for samples in whole for runs in _scores(samples)}) == 1
    rows = [_row(key, len(groups[key]), samples, tasks, even) for key, samples in kept.items()]
    notes = note(
        [chain.name for chain, trace in every if not trace], f"Left out, since they lack {metric.name}"
    )
    notes += note(
        [chain.name for chain in broken],
        "Left out, since they end in NaN or infinity, which flatters the rest",
    )
    for row in (row for row in rows if row.samples and not row.score):
        lacking = [each for each in tasks if each not in {sample.task for sample in row.samples}]
        notes += note(lacking, f"Not ranked, since {_label(names, row.settings)} has no score for")
    resumed = [chain.name for chain in chosen if chain.resumed]
    notes += _uneven(rows, tasks) + note(resumed, "Resumed from a checkpoint")
    return Results(metric, request, names, tasks, rows, notes)


def note(names: Sequence[str], text: str) -> list[str]:
    """One line that lists the first few, or none."""
    listed = "; ".join(names[:5]) + f"; and {len(names) - 5} more" * (len(names) > 5)
    return [f"{text}: {listed}."] if names else []


def _sample(trace: Trace, task: str, ends: tuple[float, float], request: Request) -> Sample | None:
    curve = trace.curve._replace(values=(trace.curve.values - ends[0]) / (ends[1] - ends[0]))
    if not np.isfinite(last := curve.values[-request.last :]).all():
        return None
    kept = np.isfinite(curve.values)
    places = (curve.steps if request.axis == "steps" else np.maximum.accumulate(curve.seconds))[kept]
    return Sample(
        trace._replace(curve=curve),
        task,
        last.mean(),
        (places, _smoothed(curve.values[kept], request.smooth)),
    )


def _smoothed(values: np.ndarray, points: int) -> np.ndarray:
    """The mean of each point and those before it."""
    sums, ends = np.append(0, np.cumsum(values)), np.arange(1, len(values) + 1)
    starts = np.maximum(ends - points, 0)
    return (sums[ends] - sums[starts]) / (ends - starts) if points > 1 else values


def _by_task(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    found = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (sample.task, sample.score)):
        found[sample.task].append(sample)
    return found


def _scores(samples: Sequence[Sample]) -> list[np.ndarray]:
    return [np.array([sample.score for sample in runs]) for runs in _by_task(samples).values()]


def _row(settings: tuple[str, ...], count: int, samples: list[Sample], tasks: list[str], even: bool) -> Row:
    lines = {task: [sample.line for sample in runs] for task, runs in _by_task(samples).items()}
    bands: dict[str | None, Band | None] = {task: statistics.band([own]) for task, own in lines.items()}
    is_whole = len(lines) == len(tasks)
    if is_whole and len(tasks) > 1:
        bands[None] = statistics.band(list(lines.values()), even)
    score = statistics.estimate(_scores(samples), even) if is_whole else None
    return Row(settings, count, samples, score, {task: band for task, band in bands.items() if band})


def _uneven(rows: Sequence[Row], tasks: Sequence[str]) -> list[str]:
    for task in tasks:
        ends = [sample.trace.curve.steps[-1] for row in rows for sample in row.samples if sample.task == task]
        if ends and min(ends) < 0.99 * max(ends):
            return [
                f"The runs end between steps {min(ends):,.0f} and {max(ends):,.0f}. Each is scored at its own end, "
                "and a curve ends with its shortest run."
            ]
    return []


def _param(chains: Sequence[Chain], name: str) -> str:
    known = sorted({key for chain in chains for run in chain.runs for key in run.params})
    forms = [key for prefix in (_SWEPT, "") for key in spellings(prefix + name.lstrip("-"))]
    alike = [key for key in known if _plain(key) in map(_plain, forms)]
    if found := [key for key in forms if key in known] or alike:
        return found[0]
    near = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(name, known, 3)
    raise HvdrlError(f"No run has the param {name!r}.{f' Did you mean {near[0]!r}?' if near else ''}")


def _plain(key: str) -> str:
    return key.lower().replace("-", "_")


def _value(chain: Chain, key: str | None) -> str:
    """Earlier releases masked some of a grid's values, which the trial's name still has."""
    if (value := chain.param(key or "")) != HIDDEN:
        return value
    name = (key or "").removeprefix(_SWEPT)
    if found := re.search(rf"(?i)(?:^|,){re.escape(name)}=(.*?)(?:,[^,=]+=|$)", chain.trial or ""):
        return distinct_value(name, found[1])
    raise HvdrlError(
        f"The param {name!r} is masked as a secret, so it cannot tell runs apart. Choose another."
    )


def _label(names: Sequence[str], settings: Sequence[str]) -> str:
    return " ".join(f"{name}={value}" for name, value in zip(names, settings, strict=True)) or "all runs"


def _order(value: str) -> tuple[int, float, str]:
    try:
        return 0, float(value), value
    except ValueError:
        return 1, 0, value
