"""Reads runs and their curves back from MLflow."""

import re
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdrl.base.credentials import without_credentials
from hvdrl.errors import HvdrlError
from hvdrl.report import tracking_store
from hvdrl.report.parent import SWEEP

_PARENT = "mlflow.parentRunId"
_POINTS = (
    "SELECT step, timestamp, CASE WHEN is_nan THEN NULL ELSE value END "
    "FROM metrics WHERE run_uuid = ? AND key = ?"
)


class Found(NamedTuple):
    """One run."""

    id: str
    name: str
    status: str
    began: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: set[str]


class Curve(NamedTuple):
    """In the order of the steps, each once. The seconds count from the start of the run."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


class History:
    """The store that the environment names, or else this folder's."""

    def __init__(self) -> None:
        self._uri = tracking_store.default_uri()
        self._file = tracking_store.sqlite_file(self._uri)
        if self._file and not self._file.exists():
            raise HvdrlError(
                f"There are no runs: {self._file} does not exist. Go to the folder where the jobs ran."
            )
        tracking_store.limit_requests()
        from mlflow import MlflowClient

        with self._asking():
            self._client = MlflowClient(self._uri)

    def runs(
        self, named: Sequence[str], experiment: str | None, terms: str
    ) -> tuple[list[Found], list[Found]]:
        """The runs with these ids or names, and then all that are chosen: those, and their children."""
        with self._asking():
            experiments = {found.name: found.experiment_id for found in self._client.search_experiments()}
            if experiment is not None and experiment not in experiments:
                raise HvdrlError(
                    f"There is no experiment {experiment!r}. There are: {', '.join(experiments)}."
                )
            within = [experiments[experiment]] if experiment else list(experiments.values())
            if (
                named and not terms and all(re.fullmatch(r"[0-9a-f]{32}", name) for name in named)
            ):  # Spare a large store.
                keys = ("attributes.run_id", f"tags.`{_PARENT}`", f"tags.`{SWEEP}`")
                searches = [f"{key} = '{name}'" for name in named for key in keys]
            else:
                searches = [terms]
            every = list({run.id: run for each in searches for run in self._search(within, each)}.values())
        for name in (
            name
            for name in named
            if not any(name in (run.id, run.name, run.tags.get(SWEEP)) for run in every)
        ):
            raise HvdrlError(
                f"{name!r} is no sweep's folder, and no run in {without_credentials(self._uri)} has that id or name."
            )
        roots = [run for run in every if run.id in named or run.name in named]
        ids = {*named, *(run.id for run in roots)}
        chosen = [
            run for run in every if not named or ids & {run.id, run.tags.get(_PARENT), run.tags.get(SWEEP)}
        ]
        return roots, chosen

    def curves(self, runs: Sequence[Found], metric: str) -> list[Curve]:
        """A SQLite store is read directly, since MLflow makes two objects for each point."""
        with self._asking():
            if self._file:
                with closing(sqlite3.connect(f"{self._file.as_uri()}?mode=ro", 60, uri=True)) as store:
                    return [_curve(run, store.execute(_POINTS, (run.id, metric)).fetchall()) for run in runs]
            with ThreadPoolExecutor(8) as pool:
                found = pool.map(lambda run: self._client.get_metric_history(run.id, metric), runs)
                return [
                    _curve(run, [(point.step, point.timestamp, point.value) for point in points])
                    for run, points in zip(runs, found, strict=True)
                ]

    def attach(self, run_id: str, files: Sequence[Path]) -> None:
        with self._asking():
            for path in files:
                self._client.log_artifact(run_id, str(path), "report")

    def _search(self, experiments: list[str], terms: str) -> list[Found]:
        runs: list[Any] = []
        token = None
        while token is None or token:
            page = self._client.search_runs(experiments, terms, order_by=["start_time"], page_token=token)
            runs, token = runs + page, page.token or ""
        return [
            Found(
                r.info.run_id,
                r.info.run_name,
                r.info.status,
                r.info.start_time,
                r.data.params,
                r.data.tags,
                {*r.data.metrics},
            )
            for r in runs
        ]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException

        try:
            yield
        except (MlflowException, sqlite3.Error, OSError) as error:
            raise HvdrlError(without_credentials(f"MLflow at {self._uri} says: {error}")) from None


def _curve(run: Found, rows: Sequence[tuple[int, int, float | None]]) -> Curve:
    """Of points at one step the latest counts, unless the script has given no steps at all."""
    steps, times, values = np.array(rows, float).reshape(-1, 3).T
    order = np.lexsort((times, steps))
    steps, times, values = steps[order], times[order], values[order]
    steps = steps if steps.any() else np.arange(len(steps), dtype=float)
    last = np.append(steps[1:] != steps[:-1], True)
    values[np.abs(values) >= sys.float_info.max * 0.99] = np.nan  # How MLflow's databases store infinity.
    return Curve(steps[last], (times[last] - run.began) / 1000, values[last])
