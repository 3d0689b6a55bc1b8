"""Predicts what comes next in a sequence that repeats, such as the backward passes before each step."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")
_LONGEST = 8  # Of a cycle. Delayed updates of an actor make cycles of two or more.
_EVIDENCE = 3


class Forecast(Generic[T]):
    """It follows the longest cycle that the latest values have repeated."""

    def __init__(self) -> None:
        self._seen: deque[T | None] = deque(maxlen=2 * _LONGEST)

    def after(self, value: T | None) -> T | None:
        """Note a value, and return the one to expect next. None if there is no telling."""
        self._seen.append(value)
        seen = list(self._seen)
        for cycle in range(_LONGEST, 0, -1):
            count = max(cycle, _EVIDENCE)
            if seen[-count:] == seen[-count - cycle : -cycle] and len(seen) >= count + cycle:
                return seen[-cycle]
        return None
