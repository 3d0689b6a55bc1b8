"""The process that writes a spool to MLflow: `python -m hvdrl.report.writer FOLDER`.

It is a process, not a thread, so that MLflow touches neither the script's random streams nor its GIL,
and so that a run whose rank 0 was killed can still be marked KILLED.
"""

import fcntl
import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from hvdrl.base.credentials import without_credentials
from hvdrl.report.delivery import Delivery
from hvdrl.report.spool import Spool, left_in, write_atomically
from hvdrl.report.tracking_store import limit_requests, load_mlflow, told

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_LAST_TRIES = 3  # Many jobs may be writing to one SQLite store.


def wait_for_work() -> int:
    """A rank's writer. It loads MLflow, and meanwhile learns from its standard input which spool to follow."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    rank_pid, loading = str(os.getppid()), threading.Thread(target=load_mlflow, daemon=True)
    loading.start()
    if not (line := _next_line()):
        return 0
    folder, records, working_folder, variables, told[:] = json.loads(line)
    try:  # Through the rank's own handle, in case the folder has been removed.
        descriptor = str(os.open(records, os.O_RDWR | os.O_APPEND))
    except OSError:
        descriptor = ""
    with suppress(OSError), open(f"{folder}/writer.log", "wb") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    loading.join()
    os.environ.update(variables)
    with suppress(OSError):
        os.chdir(working_folder)
    return main(folder, rank_pid, descriptor)


def main(folder: str, rank_pid: str = "", descriptor: str = "") -> int:
    """Follow the spool for as long as the rank lives. Without a rank, write what is there."""
    limit_requests()  # A dead server is asked again from the loop below.
    spool = Spool(Path(folder).absolute(), int(descriptor) if descriptor else None)
    earlier = spool.take_turn()
    if spool.is_empty():
        return 0  # A later launch's writer has sent it.
    delivery = Delivery(spool)
    closed, seen, retry_at, upload_at, tries = False, 0, 0.0, 0.0, 0
    while True:
        orphaned = not (rank_pid and _listen()) or str(os.getppid()) != rank_pid
        for record, seen in spool.read(seen):  # noqa: B007, B020
            closed = closed or record["kind"] == "end"
        if orphaned and not closed:
            spool.append("end", status="KILLED", reason="", time=int(time.time() * 1000))
            closed = True
        if closed or time.monotonic() >= retry_at:
            try:
                while earlier:
                    _send_earlier(earlier[0])
                    del earlier[0]
                delivery.drain(more_to_come=not closed)
            except Exception as error:
                if rank_pid and select.select([0], [], [], 0)[0] and _hear():
                    continue  # The address of a record came after the look for one.
                _note(spool.problem, error)
                tries += closed
                if closed and (tries == _LAST_TRIES or "database is locked" not in str(error)):
                    return 1
                retry_at = time.monotonic() + 15
                continue
            retry_at = time.monotonic() + 2  # Fewer, larger batches take less CPU from training.
            if (delivery.progress.ended or time.monotonic() >= upload_at) and not _upload(spool, delivery):
                upload_at = time.monotonic() + 300
        if delivery.progress.ended:
            if delivery.progress.uploads:
                return spool.ARTIFACTS_KEPT
            spool.remove()
            return 0
        time.sleep(0.05)


def send_left(parent: Path) -> int:
    """What a job's ended launches left in that folder. Returns how many there were, or raises if the store is down."""
    if not (count := len(left_in(parent))):
        return 0
    with open(parent / "lock", "ab") as lock:
        with suppress(OSError):  # Its last writer may still be at work.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        for folder in left_in(parent):
            _send_earlier(Spool(folder))
    return count


def _next_line() -> bytes:
    """Unbuffered, so that `select` knows of the lines that follow."""
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline()


def _hear() -> bool:
    """The rank sends each store's address through the pipe, since no file is to hold a password."""
    if line := _next_line():
        told.append(json.loads(line))
    return bool(line)


def _listen() -> bool:
    """False once the pipe has closed, as when an elastic rank replaces its process, which keeps its id."""
    while select.select([0], [], [], 0)[0]:
        if not _hear():
            return False
    return True


def _send_earlier(spool: Spool) -> None:
    delivery = Delivery(spool)
    delivery.drain()
    if _upload(spool, delivery):
        spool.remove()


def _upload(spool: Spool, delivery: Delivery) -> bool:
    try:
        delivery.upload()
    except Exception as error:
        _note(spool.artifact_problem, error)
        return False
    return True


def _note(path: Path, error: Exception) -> None:
    problem = without_credentials(f"{type(error).__name__}: {error}")
    print(problem, file=sys.stderr)
    with suppress(OSError):
        write_atomically(path, problem)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
