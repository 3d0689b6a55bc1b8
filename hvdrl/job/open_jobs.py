"""The jobs that are open in this process. The latest is the current one."""

import atexit
import dataclasses
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from hvdrl.base import loops
from hvdrl.comm import world
from hvdrl.errors import Failure
from hvdrl.files.files import Files
from hvdrl.host import exits
from hvdrl.host.endings import Note
from hvdrl.intercept.exits import on_exit_call, on_sudden_exit
from hvdrl.job.job import Job
from hvdrl.options import Options
from hvdrl.report import failure as printing
from hvdrl.sync.engine import Engine

_open: list[Job] = []


def current() -> Job | None:
    """The job that is open, if any."""
    return _open[-1] if _open else None


def engine() -> Engine | None:
    """The current job's, while other ranks are running this code too."""
    job = current()
    return job.engine if job and job.state.distributed else None


def files() -> Files | None:
    """The current job's, while other ranks are running this code too."""
    job = current()
    return job.files if job and job.state.distributed else None


def current_or_explicit() -> Job:
    """Outside any job, one that serves explicit calls until the process exits."""
    return current() or _open_until_exit(Job(Options.from_environment(), automatic=False))


def automatic_until_exit(values: Mapping[str, Any]) -> Job:
    """Join the automatic job that is open, or open one that lasts until the process exits."""
    return _automatic_job(values) or _open_until_exit(_new_job(values))


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this rank runs plain PyTorch, and its collectives involve no other."""
    with world.alone(), job.suspended() if (job := current()) else nullcontext():
        yield


def drawing_alike_after() -> AbstractContextManager[None]:
    """A collective, around work that only some ranks do, which may draw random numbers before training."""
    job = current()
    if not (job and job.seeds and job.trainings and job.state.distributed):
        return nullcontext()
    job.trainings.refresh()
    return job.seeds.alike_afterwards()


@contextmanager
def running(values: Mapping[str, Any]) -> Iterator[Job]:
    """Open a job around a block, or join the one that is open."""
    if outer := _automatic_job(values):
        yield outer
        return
    job = _new_job(values)
    with _pushed(job):
        try:
            on_sudden_exit(job.patches, _leave_suddenly)
            job.open(loops.here())
            yield job
        except BaseException as error:
            if os.getpid() == job.pid:
                job.close(None if _is_clean_exit(error) else error)
            raise
        job.close(None)


def _new_job(values: Mapping[str, Any]) -> Job:
    return Job(dataclasses.replace(Options.from_environment(), **values))


def _automatic_job(values: Mapping[str, Any]) -> Job | None:
    job = current()
    if job is None or not job.automatic:
        return None
    job.configure(values)
    return job


@contextmanager
def _pushed(job: Job) -> Iterator[None]:
    with ExitStack() as stack:
        if outer := current():
            stack.enter_context(outer.suspended())
        _open.append(job)
        stack.callback(_open.remove, job)
        yield


def _open_until_exit(job: Job) -> Job:
    stack = ExitStack()
    stack.enter_context(_pushed(job))
    exit_calls: list[SystemExit] = []

    def close() -> None:
        if os.getpid() != job.pid:
            return
        error = world.uncaught_error() or next((e for e in exit_calls[-1:] if not _is_clean_exit(e)), None)
        try:
            with stack:
                job.close(error, expected_work=job.automatic and job.group.size > 1)
        except BaseException as late:
            # An exception in an exit handler would leave the exit code at 0.
            if connection is None:
                printing.show(late, 0)
                exits.now(1)
            connection.abort(Failure.of(late))

    connection = job.world
    on_exit_call(job.patches, exit_calls.append)
    on_sudden_exit(job.patches, _leave_suddenly)
    (connection.before_exit.append if connection else atexit.register)(close)
    job.open()
    return job


def _leave_suddenly(code: int, site: str) -> None:
    """Before an `os._exit`. With code 0 the script has finished, so its jobs end as they would after `sys.exit()`."""
    if not _open or os.getpid() != _open[-1].pid:
        return
    if code or threading.current_thread() is not threading.main_thread():
        Note("left", _open[-1].group.rank, code, site).send()
        return
    connection = world.existing()
    try:
        while _open:
            _open.pop().close(None)
        if connection:
            connection.before_exit.clear()
            connection.leave_now()
    except BaseException as late:
        if connection is None:
            printing.show(late, 0)
        exits.now(Failure.of(late).exit_code)
    exits.flush_output()


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _after_fork() -> None:
    for job in _open:
        job.leave_in_child()


os.register_at_fork(after_in_child=_after_fork)
