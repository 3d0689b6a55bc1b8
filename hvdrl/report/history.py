"""Reads runs and their curves back from MLflow."""

import re
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from hvdrl.base.credentials import without_credentials
from hvdrl.errors import HvdrlError
from hvdrl.report import replaced, tracking_store
from hvdrl.report.parent import SWEEP

PARENT = "mlflow.parentRunId"
_EXPERIMENTS_PER_SEARCH = 500
_POINTS = (
    "SELECT step, timestamp, CASE WHEN is_nan THEN NULL ELSE value END "
    "FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY rowid"
)


class StoreError(HvdrlError):
    """MLflow does not answer, or refuses."""


class Found(NamedTuple):
    """One run."""

    id: str
    name: str
    status: str
    began: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: set[str]
    artifact_uri: str

    @property
    def resumed(self) -> bool:
        return "hvdrl.resumed_at_step" in self.tags


class Curve(NamedTuple):
    """In the order of the steps, each once. The seconds count from the start of the run."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    restarts: tuple[float, ...] = ()
    """Where the logged steps have started over."""


class History:
    """The store that the environment names, or else this folder's."""

    def __init__(self) -> None:
        self._uri = tracking_store.default_uri()
        self._file = tracking_store.sqlite_file(self._uri)
        if self._file and not self._file.exists():
            raise HvdrlError(
                f"There are no runs: {self._file} does not exist. Go to the folder where the jobs ran."
            )
        with self._asking():
            from mlflow import MlflowClient

            self._client = MlflowClient(self._uri)

    def runs(
        self, named: Sequence[str], experiment: str | None, terms: str
    ) -> tuple[list[Found], list[Found]]:
        """The runs with these ids or names, and then all that are chosen: those, and their children."""
        with self._asking():
            experiments = {
                found.name: found.experiment_id for found in _pages(self._client.search_experiments)
            }
            if experiment is not None and experiment not in experiments:
                raise HvdrlError(
                    f"There is no experiment {experiment!r}. There are: {', '.join(list(experiments)[:30])}."
                )
            within = [experiments[experiment]] if experiment else list(experiments.values())
            if (
                named and not terms and all(re.fullmatch(r"[0-9a-f]{32}", name) for name in named)
            ):  # Spare a large store.
                keys = ("attributes.run_id", f"tags.`{PARENT}`", f"tags.`{SWEEP}`")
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
            run for run in every if not named or ids & {run.id, run.tags.get(PARENT), run.tags.get(SWEEP)}
        ]
        return roots, sorted(chosen, key=lambda run: run.began or 0)

    def curves(self, wanted: Sequence[tuple[Found, str]]) -> list[Curve]:
        """Of each run and key. A SQLite store is read directly, since MLflow makes two objects for each point."""
        with self._asking():
            if self._file:
                with closing(sqlite3.connect(f"{self._file.as_uri()}?mode=ro", 60, uri=True)) as store:
                    return [
                        _curve(run, key, store.execute(_POINTS, (run.id, key)).fetchall())
                        for run, key in wanted
                    ]
            with ThreadPoolExecutor(8) as pool:
                found = pool.map(lambda pair: self._client.get_metric_history(pair[0].id, pair[1]), wanted)
                return [
                    _curve(run, key, sorted((point.step, point.timestamp, point.value) for point in points))
                    for (run, key), points in zip(wanted, found, strict=True)
                ]

    def artifacts(self, run: Found) -> list[str]:
        """As paths, or else as addresses that `mlflow.artifacts.download_artifacts` takes."""
        if run.artifact_uri.startswith(("/", "file://")):
            local = unquote(run.artifact_uri[7:]) if run.artifact_uri[0] != "/" else run.artifact_uri
            return sorted(map(str, Path(local).glob("*")))
        with suppress(StoreError, ImportError), self._asking():  # The table does not need the artifact store.
            return [f"runs:/{run.id}/{found.path}" for found in self._client.list_artifacts(run.id)]
        return [f"runs:/{run.id}/"]

    def attach(self, run_id: str, files: Sequence[Path]) -> None:
        with self._asking():
            for path in files:
                self._client.log_artifact(run_id, str(path), "report")

    def _search(self, experiments: list[str], terms: str) -> list[Found]:
        runs: list[Any] = []
        for start in range(0, len(experiments), _EXPERIMENTS_PER_SEARCH):
            some = experiments[start : start + _EXPERIMENTS_PER_SEARCH]
            runs += _pages(partial(self._client.search_runs, some, terms, order_by=["start_time"]))
        return [
            Found(
                r.info.run_id,
                r.info.run_name,
                r.info.status,
                r.info.start_time,
                r.data.params,
                r.data.tags,
                {*r.data.metrics},
                r.info.artifact_uri,
            )
            for r in runs
        ]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with tracking_store.limited_requests():
            from mlflow.exceptions import MlflowException

            try:
                yield
            except (MlflowException, sqlite3.Error, OSError) as error:
                raise StoreError(without_credentials(f"MLflow at {self._uri} says: {error}")) from None


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while token is None or token:
        page = search(page_token=token)
        yield from page
        token = page.token or ""


def _curve(run: Found, key: str, rows: Sequence[tuple[int, int, float | None]]) -> Curve:
    """Of points at one step the latest counts, unless the script has given no steps at all."""
    if gone := replaced.spans(run.tags, key):
        rows = [row for row in rows if not replaced.is_replaced(gone, *row[:2])]
    points = np.array(rows, float).reshape(-1, 3)
    steps, times, values = points[np.argsort(points[:, 1], kind="stable")].T
    restarts = () if run.resumed or "hvdrl.resumes" in run.tags else _unfold(steps)
    order = np.lexsort((times, steps))
    steps, times, values = steps[order], times[order], values[order]
    steps = steps if steps.any() else np.arange(len(steps), dtype=float)
    last = np.diff(steps, append=np.inf) != 0
    values[np.abs(values) >= sys.float_info.max * 0.99] = np.nan  # How MLflow's databases store infinity.
    return Curve(steps[last], (times[last] - run.began) / 1000, values[last], restarts)


def _unfold(steps: np.ndarray) -> tuple[float, ...]:
    """In place. A curve that a script has sent by itself may return to its first step, and goes on from its last."""
    anew = np.flatnonzero((steps[1:] == steps[:1]) & (steps[:-1] > steps[:1]))
    shifts = np.zeros(len(steps))
    shifts[anew + 1] = steps[anew] + np.maximum(0, 1 - steps[anew + 1])
    steps += np.cumsum(shifts)
    return tuple(steps[anew])
