"""The jobs that are open in this process, and the forms of `distribute` that open them."""

import atexit
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar, overload

from hvdrl.comm import children, exits, world
from hvdrl.comm.placement import placement
from hvdrl.errors import Failure, UnsupportedError
from hvdrl.job import Job
from hvdrl.options import Options, parse_arguments
from hvdrl.plugins.patches import Patches
from hvdrl.report import failure as printing
from hvdrl.sync.walk import function_roots

T = TypeVar("T")

_open: list[Job] = []
_NOTHING: Any = object()


def current() -> Job | None:
    return _open[-1] if _open else None


def require() -> Job:
    """The open job, for an adapter's patches, which run only inside one."""
    return _open[-1]


def current_or_explicit() -> Job:
    """Outside any job, one that serves explicit calls until the process exits."""
    return current() or _open_until_exit(Job(Options.from_environment(), automatic=False))


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this rank runs plain PyTorch, and its collectives involve no other."""
    with world.alone(), job.suspended() if (job := current()) else nullcontext():
        yield


def drawing_alike_after() -> AbstractContextManager[None]:
    """A collective, around work that only some ranks do, which may draw random numbers before training."""
    job = current()
    return job.seeds.unobserved() if job and job.seeds and job.together else nullcontext()


@overload
def distribute(target: T, /, **options: Any) -> T: ...
@overload
def distribute(**options: Any) -> Callable[[T], T]: ...
def distribute(target: Any = _NOTHING, /, **options: Any) -> Any:
    """Distribute whatever a function trains until it returns, or a class or an agent until exit.

    A class or an agent comes back as it was. `docs/options.md` lists the options.
    """
    values = parse_arguments(options)
    if target is _NOTHING:
        return functools.partial(distribute, **options)
    if inspect.isroutine(target) or isinstance(target, functools.partial) or _is_decorated(target):
        return _distribute_function(target, values)
    if target is None or isinstance(target, (str, bytes, int, float)):
        raise TypeError(
            f"distribute() takes a function, a class or an agent, not {target!r}. "
            "Options go by name, as in distribute(batch='split')."
        )
    if not _in_child():
        job = _automatic_job(values) or _open_until_exit(_new_job(values))
        if not isinstance(target, type):
            job.attach([(type(target).__name__, target)])
    return target


@contextmanager
def running(values: Mapping[str, Any]) -> Iterator[Job]:
    """Open a job around a block, or join the one that is open."""
    if outer := _automatic_job(values):
        yield outer
        return
    job = _new_job(values)
    with _pushed(job):
        try:
            job.open()
            yield job
        except BaseException as error:
            if os.getpid() == job.pid:
                job.close(None if _is_clean_exit(error) else error)
            raise
        job.close(None)


def _distribute_function(function: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise UnsupportedError(
            f"{function.__name__} is a generator or a coroutine, so it would return, and end the job, before it "
            "had trained anything. Put @hvdrl.distribute on the function that runs it."
        )

    @functools.wraps(function)
    def distributed(*args: Any, **kwargs: Any) -> Any:
        if _in_child():
            return function(*args, **kwargs)
        outermost = not _automatic_job({})
        with running(values) as job:
            if outermost:
                job.attach(function_roots(function, args, kwargs), strict=False)
            return function(*args, **kwargs)

    return distributed


def _is_decorated(target: object) -> bool:
    """Whether it is a function inside a callable object, such as a click command or a cache."""
    if isinstance(target, type) or not callable(target):
        return False
    return any(
        inspect.isroutine(inspect.getattr_static(target, name, None)) for name in ("__wrapped__", "callback")
    )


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

    def note_exit(original: Callable[..., NoReturn], code: Any = None) -> NoReturn:
        exit_calls.append(SystemExit(code))  # An exit handler has no other way to learn the code.
        original(code)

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

    patches, connection = Patches(), world.connect()
    stack.callback(patches.undo)
    patches.wrap(sys, "exit", note_exit)
    (connection.before_exit.append if connection else atexit.register)(close)
    job.open()
    return job


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _in_child() -> bool:
    """A worker of a one-process script, as in a sweep, may be a job of its own. A rank's may not."""
    return children.is_importing_parent() or (placement().size > 1 and children.is_child())


def _after_fork() -> None:
    for job in _open:
        job.leave_in_child()


os.register_at_fork(after_in_child=_after_fork)
