"""`log`, a script's way into the job's MLflow run."""

from collections.abc import Mapping
from typing import Any

from hvdrl.host import children
from hvdrl.job import open_jobs


def log(metrics: Mapping[Any, Any], step: int | None = None) -> None:
    """Record rank 0's numbers in the job's MLflow run. It waits for nothing, and any rank may skip it."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"log() takes a dictionary, as in log({{'loss': 0.5}}, step=1), not {metrics!r}.")
    if open_jobs.current() or not children.is_child():
        open_jobs.current_or_explicit().run.metrics(metrics, step)
