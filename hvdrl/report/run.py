"""The job's MLflow run, as the training code sees it. No call waits for the tracking store."""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hvdrl.base.messages import warn
from hvdrl.report import checkout
from hvdrl.report.credentials import shown_value, without_credentials
from hvdrl.report.names import Keys, as_number, flatten
from hvdrl.report.spool import Spool
from hvdrl.report.tracking_store import DEFAULT_URI, default_uri

WRITER = "hvdrl.report.writer"
# Without the working directory on its path, where a user's `random.py` could shadow a library.
_START_WRITER = f"import os, sys; del sys.path[0]; from {WRITER} import main; os._exit(main(*sys.argv[1:]))"
_LONGEST_WAIT = 45


class Destination(NamedTuple):
    """The tracking store, and the run or experiment in it."""

    uri: str
    run_id: str | None
    experiment_id: str | None
    experiment_name: str | None

    @classmethod
    def from_environment(cls) -> "Destination":
        names = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")
        return cls(default_uri(), *(os.environ.get(n) for n in names))


class Run:
    """The run of a rank that records nothing."""

    @property
    def opened(self) -> bool:
        return False

    def cancel(self) -> None:
        """Record nothing after all. Only for a run that has not opened."""

    def metrics(self, values: Mapping[Any, Any], step: int | None = None) -> None:
        """Numbers become metrics, and text becomes params. Without a step, each name counts its own."""

    def params(self, values: Mapping[Any, Any]) -> None: ...

    def artifact(self, name: str, save: Callable[[str], object]) -> None:
        """Call `save` with a path, and store the file under that name."""

    def continue_as(self, key: str, folder: Path) -> None:
        """Be one run with the job's other launches, which have this key and keep their records in that folder."""

    def describe(self) -> str:
        return "off"

    def end(self, status: str, reason: str = "", seconds: float | None = None) -> None:
        """Wait at most that long for everything to be written. Only the first status counts."""


class SpooledRun(Run):
    """It opens at the first record, by when the script has chosen its tracking server and experiment."""

    def __init__(self, params: Callable[[], Mapping[str, Any]]) -> None:
        self.destination: Callable[[], Destination] = Destination.from_environment
        self.name = f"{Path(sys.argv[0] or 'python').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        self._job_params = params
        self._folder = os.getcwd()
        self._checkout = checkout.tags(sys.argv[0])  # Now: the user may edit or commit while data loads.
        self._began = _now()
        self._spool: Spool | None = None
        self._writer: subprocess.Popen[bytes] | None = None
        self._target: Destination | None = None
        self._metric_keys, self._param_keys = Keys(), Keys()
        self.next_steps: Counter[str] = Counter()
        self._params: dict[str, str] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._ended = self._cancelled = False
        self._key = ""
        self._spools: Path | None = None

    @property
    def opened(self) -> bool:
        return self._spool is not None

    def cancel(self) -> None:
        self._cancelled = self._ended = True

    def metrics(self, values: Mapping[Any, Any], step: int | None = None) -> None:
        for name, value in flatten(values, "/"):
            if isinstance(value, str):
                self.params({name: value})
            elif (number := as_number(value)) is None:
                self._warn_once(
                    name, f"The metric {name!r} is not one number, and is not logged. Log its mean."
                )
            else:
                at = self.next_steps[name] if step is None else int(step)
                self.next_steps[name] = at + 1
                self._append("metric", key=self._metric_keys(name), value=number, step=at, time=_now())

    def params(self, values: Mapping[Any, Any]) -> None:
        for name, value in flatten(values, "."):
            text = shown_value(name, str(value)).encode(errors="replace").decode()
            if name not in self._params:
                self._params[name] = text
                self._append("param", key=self._param_keys(name), value=text)
            elif self._params[name] != text:
                self._warn_once(name, f"MLflow takes each param once, so {name!r} keeps its first value.")

    def artifact(self, name: str, save: Callable[[str], object]) -> None:
        if not self._ended:
            folder = self._open().folder
            path = Path(tempfile.mkdtemp(dir=folder), name)
            save(str(path))
            self._append("artifact", path=str(path.relative_to(folder)))

    def continue_as(self, key: str, folder: Path) -> None:
        self._key, self._spools = key, folder
        if self._spool:
            self._aim(self._spool)

    def describe(self) -> str:
        if self._cancelled:
            return super().describe()
        self._open()
        assert self._target is not None
        uri = f"{self._folder}/mlflow.db" if self._target.uri == DEFAULT_URI else self._target.uri
        return f"run {self._target.run_id or self.name} in {without_credentials(uri)}"

    def follow(self) -> None:
        """The script has opened a run of its own, which is the job's run from now on."""
        if self._ended:
            return
        if self._spool is None:
            self._open()
        else:
            self._aim(self._spool)

    def wait_for_store(self) -> None:
        """Two processes that create one SQLite store at once corrupt it, so the script goes second."""
        spool, writer = self._spool, self._writer
        if spool and writer and self._target and self._target.uri.startswith("sqlite"):
            while writer.poll() is None and not spool.progress.exists() and not spool.problem.exists():
                time.sleep(0.05)

    def end(self, status: str, reason: str = "", seconds: float | None = None) -> None:
        if self._cancelled:
            return
        with self._lock:
            first = not self._ended
            self._append("end", status=status, reason=without_credentials(reason), time=_now())
            self._ended = True
        assert self._writer is not None and self._spool is not None
        try:
            failed = self._writer.wait(seconds or _LONGEST_WAIT)
        except subprocess.TimeoutExpired:
            if seconds is None:
                warn(
                    f"MLflow is slow. Process {self._writer.pid} goes on sending the run from {self._spool.folder}."
                )
            return
        if failed and first:
            resend = shlex.join([sys.executable, "-m", WRITER, str(self._spool.folder)])
            warn(
                f"The MLflow run is incomplete ({self._problem()}). To send the rest, run in {self._folder}: {resend}"
            )

    def _append(self, kind: str, **fields: Any) -> None:
        if self._ended:
            return
        spool = self._open()
        try:
            spool.append(kind, **fields)
        except OSError as error:
            self._warn_once("disk", f"Records for MLflow are being lost: {spool.folder}: {error.strerror}.")
        if kind != "end" and "" not in self._warned and spool.problem.exists():
            self._warn_once(
                "", f"MLflow cannot be written to ({self._problem()}). Records wait in {spool.folder}."
            )

    def _open(self) -> Spool:
        with self._lock:
            if self._spool is None:
                self._spool = Spool.create(self._spools)
                self._aim(self._spool)
                self.params(self._job_params())
                self._append("packages")
                with (self._spool.folder / "writer.log").open("wb") as log:
                    self._writer = subprocess.Popen(
                        [sys.executable, "-c", _START_WRITER, str(self._spool.folder), str(os.getpid())],
                        cwd=self._folder,
                        env={**os.environ, "OMP_NUM_THREADS": "1"},
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            return self._spool

    def _aim(self, spool: Spool) -> None:
        self._target = self.destination()
        tags = {"mlflow.source.name": sys.argv[0], "mlflow.source.type": "LOCAL", **self._checkout}
        spool.append(
            "open", **self._target._asdict(), name=self.name, tags=tags, key=self._key, time=self._began
        )

    def _problem(self) -> str:
        assert self._spool is not None
        path = self._spool.problem
        return (
            path.read_text(encoding="utf-8")[:400]
            if path.exists()
            else f"see {self._spool.folder}/writer.log"
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


def _now() -> int:
    return int(time.time() * 1000)
