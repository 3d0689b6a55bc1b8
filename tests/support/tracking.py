"""Reads what a job left in MLflow."""

from pathlib import Path


def client(folder):
    from mlflow import MlflowClient

    path = Path(folder, "mlflow.db").resolve()
    assert path.exists()
    return MlflowClient(f"sqlite:///{path}")


def runs(folder):
    store = client(folder)
    return store.search_runs([experiment.experiment_id for experiment in store.search_experiments()])


def curve(folder, run, key):
    return [(m.step, m.value) for m in client(folder).get_metric_history(run.info.run_id, key)]


def artifact(run, name):
    return Path(run.info.artifact_uri.removeprefix("file://"), name)
