"""`distribute`, in its forms for a function, a class and an agent."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from hvdrl.errors import UnsupportedError
from hvdrl.host import children
from hvdrl.host.placement import placement
from hvdrl.job import open_jobs
from hvdrl.options import parse_arguments
from hvdrl.sync.walk import function_roots

T = TypeVar("T")

_NOTHING: Any = object()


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
        job = open_jobs.automatic_until_exit(values)
        if not isinstance(target, type):
            job.attach([(type(target).__name__, target)])
    return target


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
        outer = open_jobs.current()
        with open_jobs.running(values) as job:
            if job is outer:
                with job.inner_call():
                    return function(*args, **kwargs)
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


def _in_child() -> bool:
    """A worker of a one-process script, as in a sweep, may be a job of its own. A rank's may not."""
    return children.is_importing_parent() or (placement().size > 1 and children.is_child())
