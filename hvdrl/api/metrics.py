"""A script's ways into the job's MLflow run."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from hvdrl.files.scope import untouched
from hvdrl.host import children
from hvdrl.job import open_jobs
from hvdrl.report.run import Run


def log(metrics: Mapping[Any, Any], step: int | None = None) -> None:
    """Record rank 0's numbers in the job's MLflow run. It waits for nothing, and any rank may skip it."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"log() takes a dictionary, as in log({{'loss': 0.5}}, step=1), not {metrics!r}.")
    if run := _run():
        run.metrics(metrics, step)


def log_params(params: Any) -> None:
    """Record rank 0's settings: a dictionary, or an object such as argparse's or a dataclass. It waits for nothing."""
    if not isinstance(params, Mapping) and not hasattr(params, "__dict__"):
        raise TypeError(
            f"log_params() takes a dictionary, as in log_params({{'gamma': 0.99}}), not {params!r}."
        )
    if run := _run():
        run.params(params if isinstance(params, Mapping) else vars(params))


def log_artifact(path: "str | os.PathLike[str]", name: str | None = None) -> None:
    """Attach rank 0's file or folder, as it is now, to the run. `name` is its path there. It waits for nothing."""
    source = Path(os.path.abspath(path))
    inner = PurePosixPath(name or source.name)
    if inner.is_absolute() or ".." in inner.parts or not inner.name:
        raise ValueError(
            f"log_artifact() takes a name inside the run, such as 'plots/return.png', not {name!r}."
        )
    if run := _run():
        if not source.exists() and not open_jobs.current_or_explicit().group.rank:
            raise FileNotFoundError(f"log_artifact() finds no {source}. Write the file first, on rank 0 too.")
        with untouched():
            copy = shutil.copytree if source.is_dir() else shutil.copyfile
            run.artifact(str(inner), lambda target: copy(source, target))


def _run() -> Run | None:
    return open_jobs.current_or_explicit().run if open_jobs.current() or not children.is_child() else None
