"""Where a folder's runs are kept."""

import os
from pathlib import Path

DEFAULT_URI = "sqlite:///mlflow.db"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}


def default_uri() -> str:
    """The store that the environment names, or else the one in the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI


def sqlite_file(uri: str) -> Path | None:
    """The database's path, or None for any other kind of store."""
    return (
        Path(uri.removeprefix("sqlite:///").partition("?")[0]).absolute()
        if uri.startswith("sqlite:///")
        else None
    )


def limit_requests() -> None:
    """For a process of hvdrl's own. MLflow would wait minutes for a dead server."""
    limits = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
    for name, value in (limits | NO_TELEMETRY).items():
        os.environ.setdefault(name, value)


def open_store(uri: str) -> None:
    """Raises if it does not answer."""
    limit_requests()
    from mlflow import MlflowClient

    MlflowClient(uri).search_experiments(max_results=1)
