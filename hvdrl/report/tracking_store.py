"""Where a folder's runs are kept."""

import fcntl
import gc
import importlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from hvdrl.base.credentials import HIDDEN, could_be, shown_value
from hvdrl.base.environment import cache_folder
from hvdrl.errors import HvdrlError

DEFAULT_URI = "sqlite:///mlflow.db"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}
_LIMITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"} | NO_TELEMETRY
# A call must have arrived when it returns, and the links that MLflow prints hold the address's password.
_FIXED = {"MLFLOW_ENABLE_ASYNC_LOGGING": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}

told: list[str] = []
"""In the writer: the addresses that its rank has given it, with their credentials."""


def default_uri() -> str:
    """The store that the environment names, or else the one in the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI


def stored_uri(uri: str) -> str:
    """For a file, so without credentials."""
    return uri if uri.startswith(("sqlite", "file:")) or "://" not in uri else shown_value("uri", uri)


def whole_uri(stored: str) -> str:
    """With the credentials that the rank or the environment has for it."""
    if HIDDEN not in stored:
        return stored
    for uri in (*reversed(told), default_uri()):
        if could_be(stored, uri):
            return uri
    raise HvdrlError(
        f"The credentials for {stored} are not stored. Set MLFLOW_TRACKING_URI to the whole address."
    )


def sqlite_file(uri: str) -> Path | None:
    """The database's path, or None for any other kind of store."""
    if not uri.startswith("sqlite"):
        return None
    from sqlalchemy.engine import make_url

    database = make_url(uri).database
    return Path(database).absolute() if database and not database.startswith((":memory:", "file:")) else None


def from_anywhere(uri: str) -> str:
    """The same store, for a process in another folder."""
    if path := sqlite_file(uri):
        from sqlalchemy.engine import make_url

        return make_url(uri).set(database=str(path)).render_as_string()
    return uri if ":" in uri or uri == "databricks" else os.path.abspath(uri)


def latest_experiment(store: Path) -> int:
    """That of the newest run in a SQLite store."""
    with closing(sqlite3.connect(store, 60)) as tables:
        query = (
            "SELECT experiment_id FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time DESC LIMIT 1"
        )
        return next((int(row[0]) for row in tables.execute(query)), 0)


def limit_requests() -> None:
    """For a process of hvdrl's own. MLflow would wait minutes for a dead server."""
    os.environ.update({name: os.environ.get(name, value) for name, value in _LIMITS.items()} | _FIXED)


@contextmanager
def limited_requests() -> Iterator[None]:
    """The same for a while, in a process whose variables the user's code gets."""
    before = {name: os.environ.get(name) for name in _LIMITS | _FIXED}
    limit_requests()
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def load_mlflow() -> None:
    """In a process of hvdrl's own. The garbage collector would take a quarter of the time, and find nothing."""
    limit_requests()
    gc.disable()
    try:
        importlib.import_module(
            "mlflow.store.tracking.sqlalchemy_store" if default_uri().startswith("sqlite") else "mlflow"
        )
    finally:
        gc.freeze()
        gc.enable()


def open_store(uri: str) -> None:
    """Raises if it does not answer."""
    limit_requests()
    from mlflow import MlflowClient

    create_store(uri)
    MlflowClient(uri).search_experiments(max_results=1)


def create_store(uri: str) -> None:
    """Make a SQLite store that is missing. It gets its name only once it is whole, since jobs may start together."""
    path = sqlite_file(uri)
    if path is None or path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        with suppress(OSError):  # Without a lock each job makes a store, and all take the first.
            fcntl.flock(folder, fcntl.LOCK_EX)
        if path.exists():
            return
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdrl-store-")), "mlflow.db")
        _build(draft)
        part = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
        stack.callback(part.unlink, missing_ok=True)
        shutil.copyfile(draft, part)
        try:
            os.link(part, path)
        except OSError:  # Another job was first, or this file system has no links.
            if not path.exists():
                part.rename(path)


def _build(draft: Path) -> None:
    """MLflow makes its tables by replaying every migration, so the empty tables are cached for each version."""
    import mlflow
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    empty = cache_folder() / f"mlflow-{mlflow.__version__}.db"
    if cached := os.access(empty, os.R_OK):
        shutil.copyfile(empty, draft)
    SqlAlchemyStore(f"sqlite:///{draft}", "./mlruns").engine.dispose()  # It adds the default experiment.
    if not cached:
        with suppress(OSError, sqlite3.Error):  # The cache may be read-only.
            empty.parent.mkdir(parents=True, exist_ok=True)
            part = shutil.copyfile(draft, empty.with_suffix(f".{os.urandom(6).hex()}"))
            with closing(sqlite3.connect(part)) as tables, tables:
                tables.execute("DELETE FROM experiments")
            os.replace(part, empty)
