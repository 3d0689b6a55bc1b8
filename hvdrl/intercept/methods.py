"""Watches the methods of a script's own classes, which may be pickled by value, compiled or inspected."""

import operator
from collections.abc import Callable
from typing import Any

import torch


class Watched:
    """Stands in a class for a function. Only an instance's lookup sees it: all else gets the plain function."""

    def __init__(self, function: Any, choose: Callable[[Any, object], Any]) -> None:
        """`choose` gets the function and the instance, and returns the function to call."""
        self._function, self._choose = function, choose

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if instance is None or torch.compiler.is_compiling():
            return self._function.__get__(instance, kind)
        return self._choose(self._function, instance).__get__(instance, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For a patch that is laid over it."""
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._function], 0)
