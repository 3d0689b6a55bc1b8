"""The transfer that a rank has begun and not ended. Its own thread writes here, and its watchdog reads."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Stall(NamedTuple):
    """A transfer that has not ended, and for how long."""

    number: int
    what: str
    seconds: float
    on_gpu: bool


class Transfers:
    """Counts this rank's transfers, and remembers the latest on the host and the latest on the GPU."""

    def __init__(self) -> None:
        self._count = 0
        self._open: tuple[int, str] | None = None
        self._queued: tuple[int, str, Callable[[], bool]] | None = None
        self._seen = (0, 0.0)

    def begin(self, what: str) -> None:
        """The ranks have agreed on it, and the bytes start to move."""
        self._count += 1
        self._open = self._count, what

    def end(self) -> None:
        self._open = None

    def queue(self, what: str, is_done: Callable[[], bool]) -> None:
        """A GPU works in order, so its latest sum stands for all before it."""
        self._count += 1
        self._queued = self._count, what, is_done

    def stall(self) -> Stall | None:
        """The unfinished transfer, timed from the first call that saw it."""
        queued = self._queued
        on_gpu = queued is not None and not queued[2]()
        unfinished = queued if on_gpu else self._open
        if unfinished is None:
            return None
        if self._seen[0] != unfinished[0]:
            self._seen = unfinished[0], time.monotonic()
        return Stall(unfinished[0], unfinished[1], time.monotonic() - self._seen[1], on_gpu)
