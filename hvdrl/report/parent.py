"""A sweep's MLflow run. Its trials' runs are its children through their tags, so they are written as any job's."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdrl.base.credentials import shown_value, without_credentials
from hvdrl.base.messages import warn
from hvdrl.errors import HvdrlError
from hvdrl.report import tracking_store
from hvdrl.report.names import Keys
from hvdrl.report.writer import send_left

SWEEP, TRIAL = "hvdrl.sweep", "hvdrl.trial"


class Parent:
    """Building one loads MLflow, and writes nothing."""

    def __init__(self, experiment: str | None, script: str) -> None:
        with tracking_store.limited_requests():
            from mlflow import MlflowClient

        self._connect = MlflowClient
        self._uri = tracking_store.from_anywhere(tracking_store.default_uri())
        self._name = f"{script}-sweep-{time.strftime('%Y%m%d-%H%M%S')}"
        self._script, self._run_id, self._experiment_id = script, "", ""
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or ""

    @tracking_store.limited_requests()
    def open(self, earlier: str | None, tags: Mapping[str, str], described: Mapping[str, str]) -> str:
        """Go on in the run of an earlier launch, if the store has it. Returns the run's id."""
        try:
            tracking_store.create_store(self._uri)
            client, keys = self._connect(self._uri), Keys()
            run = self._find(client, earlier) or client.create_run(
                self._experiment(client), run_name=self._name
            )
            self._run_id, self._name, self._experiment_id = (
                run.info.run_id,
                run.info.run_name,
                run.info.experiment_id,
            )
            self.experiment = client.get_experiment(self._experiment_id).name
            client.update_run(self._run_id, status="RUNNING")
            for name, value in {
                **tags,
                **{f"{SWEEP}.{name}": text for name, text in described.items()},
            }.items():
                client.set_tag(self._run_id, keys(name), shown_value(name, value)[:5000])
        except Exception as error:
            raise HvdrlError(
                without_credentials(
                    f"MLflow at {self._uri} cannot be written to ({error}). Fix that, or use --no-tracking."
                )
            ) from None
        return self._run_id

    def describe(self) -> str:
        return f"run {self._name} of the experiment {self.experiment}, in {without_credentials(self._uri)}"

    def tags(self, trial: str) -> dict[str, str]:
        return {"mlflow.parentRunId": self._run_id, SWEEP: self._run_id, TRIAL: trial}

    def variables(self) -> dict[str, str]:
        """For a trial, which works in another folder."""
        return {"MLFLOW_TRACKING_URI": self._uri}

    def drop(self, trial: str, spools: Iterable[Path]) -> None:
        """A trial starts anew, so the runs of its earlier launches go to MLflow's deleted runs."""
        with self._client() as client:
            for folder in spools:  # A deleted run would refuse them for ever.
                send_left(folder)
            terms = f"tags.`{SWEEP}` = '{self._run_id}' and tags.`{TRIAL}` = '{trial}'"
            for run in client.search_runs([self._experiment_id], terms):
                client.delete_run(run.info.run_id)

    def end(self, status: str) -> None:
        with self._client() as client:
            client.set_terminated(self._run_id, status)

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Trials go on while the store is down."""
        try:
            with tracking_store.limited_requests():
                yield self._connect(self._uri)
        except Exception as error:
            warn(f"The sweep's MLflow run cannot be updated ({error}).")

    def _experiment(self, client: Any) -> str:
        if not self.experiment and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        found = client.get_experiment_by_name(name := self.experiment or self._script)
        return str(found.experiment_id if found else client.create_experiment(name))

    @staticmethod
    def _find(client: Any, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None
