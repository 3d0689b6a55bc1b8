"""Runs a function in each worker process of a vector environment.

Those workers can only be asked to call a method of their environment by name. So the name that they get is an
object which, as it is unpickled, gives the environment such a method for one call.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hvdrl.base.frames import package_of

Call = Callable[[Any, Any], Any]
"""Takes a vector environment and a name. Returns each worker's answer, or None if they cannot be asked now."""

_METHOD = "hvdrl_call"


class OnArrival:
    """Calls its function when it is unpickled, and becomes the result."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call


class Workers:
    """The kinds of vector environments that a job knows."""

    def __init__(self) -> None:
        self._calls: dict[type, Call] = {}

    def add_kind(self, kind: type, call: Call) -> None:
        self._calls[kind] = call

    def has_them(self, thing: object) -> bool:
        return issubclass(type(thing), tuple(self._calls))

    def run(self, envs: Any, function: Callable[[Any], Any]) -> list[Any] | None:
        """What `function(env)` gives in each worker."""
        call = next(call for kind, call in self._calls.items() if isinstance(envs, kind))
        answers = call(envs, OnArrival(_lend, function))
        return None if answers is None else [answer[0] for answer in answers if isinstance(answer, list)]


def _lend(function: Callable[[Any], Any]) -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (package_of(frame) == "hvdrl" or "env" not in frame.f_locals):
        frame = frame.f_back
    if frame is None:  # A worker of the script's own making.
        return "__repr__"
    env = frame.f_locals["env"]
    vars(env)[_METHOD] = _Lent(function, env)
    return _METHOD


class _Lent:
    """A worker calls it, or sends it as an attribute's value. Either way the answer is a list of one result."""

    def __init__(self, function: Callable[[Any], Any], env: Any) -> None:
        self._function, self._env = function, env

    def __call__(self) -> list[Any]:
        del vars(self._env)[_METHOD]
        return [self._function(self._env)]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self(),)
