"""On rank 0: the spool, and the process that sends it."""

import atexit
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdrl.report.spool import Spool

WRITER = "hvdrl.report.writer"
# Without the working directory on its path, where a user's `random.py` could shadow a library.
_START_WRITER = (
    f"import os, sys; del sys.path[0]; from {WRITER} import wait_for_work; os._exit(wait_for_work())"
)
_LONGEST_WAIT = 45
_LISTED = 6
_idle: dict[int, "subprocess.Popen[bytes]"] = {}  # By this process's id, since a fork must start its own.


def warm_up() -> None:
    """Start a writer now, so that it loads MLflow while this process loads torch and the script."""
    if os.getpid() not in _idle or _idle[os.getpid()].poll() is not None:
        _idle[os.getpid()] = subprocess.Popen(
            [sys.executable, "-c", _START_WRITER],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


@atexit.register
def cool_down() -> None:
    """End a writer that has got no work."""
    if writer := _idle.pop(os.getpid(), None):
        with writer:
            writer.kill()


class Sender:
    """No call but `wait` waits for the tracking store."""

    def __init__(self, parent: Path | None, folder: str, warn_once: Callable[[str, str], None]) -> None:
        """The spool lies in `parent`, and the writer works in `folder`."""
        self.spool = Spool.create(parent)
        self._folder, self._warn_once = folder, warn_once
        self._writer: subprocess.Popen[bytes] | None = None
        self._deadline: float | None = None
        self._uris: list[str] = []

    def append(self, kind: str, **fields: Any) -> None:
        spool = self.spool
        try:
            spool.append(kind, **fields)
        except OSError as error:
            self._warn_once("disk", f"Records for MLflow are being lost: {spool.folder}: {error.strerror}.")
        self._writer = self._writer or self._start()
        if kind != "end" and spool.problem.exists():
            problem = self._problem(spool.problem)
            self._warn_once(
                "store", f"MLflow cannot be written to ({problem}). Records wait in {spool.folder}."
            )

    def tell(self, uri: str) -> None:
        """Before a record that names the store without its credentials."""
        _write_line(self._writer, uri) if self._writer else self._uris.append(uri)

    def wait(self, seconds: float | None) -> None:
        """After the last record. Several threads of a failing rank may wait, and together take no longer."""
        assert self._writer is not None
        spool = self.spool
        self._deadline = self._deadline or time.monotonic() + (seconds or _LONGEST_WAIT)
        try:
            failed = self._writer.wait(max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if seconds is None:
                slow = (
                    f"MLflow is slow. Process {self._writer.pid} goes on sending the run from {spool.folder}."
                )
                self._warn_once("end", slow)
            return
        resend = f"run in {self._folder}: {shlex.join([sys.executable, '-m', WRITER, str(spool.folder)])}"
        if failed == spool.ARTIFACTS_KEPT:
            names = sorted({path.name for path in spool.folder.glob("*/*")})
            self._warn_once(
                "end",
                f"The MLflow run has its metrics and status, but its artifacts cannot be stored "
                f"({self._problem(spool.artifact_problem)}). They are kept in {spool.folder}: "
                f"{', '.join(names[:_LISTED])}{', and more' * (len(names) > _LISTED)}. To send them, {resend}",
            )
        elif failed:
            problem = self._problem(spool.problem)
            self._warn_once("end", f"The MLflow run is incomplete ({problem}). To send the rest, {resend}")

    def _start(self) -> "subprocess.Popen[bytes]":
        """The script may have set variables since the writer started, such as a server's password."""
        warm_up()
        writer, spool = _idle.pop(os.getpid()), self.spool
        records = f"/proc/{os.getpid()}/fd/{spool.descriptor}"
        _write_line(writer, [str(spool.folder), records, self._folder, {**os.environ}, self._uris])
        return writer

    def _problem(self, path: Path) -> str:
        return (
            path.read_text(encoding="utf-8")[:400] if path.exists() else f"see {self.spool.folder}/writer.log"
        )


def _write_line(writer: "subprocess.Popen[bytes]", value: object) -> None:
    assert writer.stdin is not None
    with suppress(BrokenPipeError):  # `wait` reports a writer that has failed.
        writer.stdin.write(json.dumps(value).encode() + b"\n")
        writer.stdin.flush()
