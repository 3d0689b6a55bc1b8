"""The numbers behind a report, as data frames. Each starts with the row's settings and the metric."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hvdrl.experiment.results import Results, Row, Sample
from hvdrl.experiment.statistics import Estimate

_MOST_PAIRED = 30
_OWN = (
    "metric task run run_id resumed runs scored iqm low high score step seconds value phase threshold share"
)


def table(results: Results) -> pd.DataFrame:
    """A line for each row."""
    lines = [
        _of_row(results, row)
        | {"runs": row.runs, "scored": len(row.samples)}
        | _ends("iqm", row.score or Estimate(*np.full(3, np.nan)))
        | {"resumed": sum(sample.trace.chain.resumed for sample in row.samples)}
        for row in results.rows
    ]
    return pd.DataFrame(lines)


def runs(results: Results) -> pd.DataFrame:
    """Each run's score."""
    return pd.DataFrame(
        _of_run(results, row, sample)
        | {"seed": sample.trace.chain.param("sweep.seed"), "score": sample.score}
        | {"resumed": sample.trace.chain.resumed}
        for row in results.rows
        for sample in row.samples
    )


def curves(results: Results) -> pd.DataFrame:
    """Every point of every run, not smoothed."""
    return _joined(
        _of_run(results, row, sample)
        | {"step": curve.steps.astype(int), "seconds": curve.seconds, "value": curve.values}
        | {"phase": 1 + np.searchsorted([change.step for change in sample.trace.changes], curve.steps)}
        for row in results.rows
        for sample in row.samples
        for curve in [sample.trace.curve]
    )


def bands(results: Results) -> pd.DataFrame:
    """The lines and bands of the figure. Those of all tasks together have no task."""
    axis = "step" if results.request.axis == "steps" else "seconds"
    return _joined(
        _of_row(results, row) | _task(results, task) | {axis: places} | _ends("iqm", band)
        for row in results.rows
        for task, (places, band) in row.bands.items()
    )


def improvement(results: Results) -> pd.DataFrame:
    """For each pair of rows. With very many rows, only the best are paired."""
    return pd.DataFrame(
        {"metric": results.metric.name, "row": results.label(first), "over": results.label(second)}
        | _ends("probability", results.improvement(first, second))
        for first, second in itertools.permutations(results.ranked()[:_MOST_PAIRED], 2)
    )


def profiles(results: Results) -> pd.DataFrame:
    """The share of each row's runs that score above each threshold."""
    return _joined(
        _of_row(results, row) | {"threshold": thresholds} | _ends("share", shares)
        for row, thresholds, shares in results.profiles()
    )


def _of_row(results: Results, row: Row) -> dict[str, Any]:
    """A setting that has the name of another column gets `param.` before it."""
    taken = set(_OWN.split()) - ({"task"} if not results.request.tasks else set())
    names = ["param." * (name in taken) + name for name in results.names]
    return {**dict(zip(names, row.settings, strict=True)), "metric": results.metric.name}


def _of_run(results: Results, row: Row, sample: Sample) -> dict[str, Any]:
    chain = sample.trace.chain
    return (
        _of_row(results, row) | _task(results, sample.task) | {"run": chain.name, "run_id": chain.runs[-1].id}
    )


def _task(results: Results, task: str | None) -> dict[str, str | None]:
    return {"task": task} if results.request.tasks else {}


def _ends(name: str, found: Estimate) -> dict[str, Any]:
    return dict(zip((name, "low", "high"), (np.asarray(each)[()] for each in found), strict=True))


def _joined(parts: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(part) for part in parts] or [pd.DataFrame()], ignore_index=True)
