"""Reads what a job left in MLflow."""

import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import BIN, Launch, free_port


@contextmanager
def server(folder, port=None):
    """On loopback, for the folder's store. Gives its address."""
    port = port or free_port()
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        "1",
        "--backend-store-uri",
        "sqlite:///mlflow.db",
    ]
    served = Launch(
        [BIN / "mlflow", "server", *flags], folder, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )
    try:
        deadline = time.monotonic() + 90
        while "Application startup complete" not in served.output():
            assert time.monotonic() < deadline, served.output()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        served.process.terminate()
        served.wait(30)


def client(folder):
    from mlflow import MlflowClient

    path = Path(folder, "mlflow.db").resolve()
    assert path.exists()
    return MlflowClient(f"sqlite:///{path}")


def runs(folder):
    store = client(folder)
    experiments = [experiment.experiment_id for experiment in store.search_experiments()]
    return store.search_runs(experiments, order_by=["start_time"])


def family(folder):
    """The one parent, and its children in the order of their names."""
    found = runs(folder)
    (parent,) = (run for run in found if "mlflow.parentRunId" not in run.data.tags)
    children = sorted((run for run in found if run is not parent), key=lambda run: run.info.run_name[-1])
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    return parent, children


def curve(folder, run, key):
    return [(m.step, m.value) for m in client(folder).get_metric_history(run.info.run_id, key)]


def artifact(run, name):
    return Path(run.info.artifact_uri.removeprefix("file://"), name)
