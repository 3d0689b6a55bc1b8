"""A little memory that a rank shares with its children, so that they can follow it without being asked."""

import functools
import mmap
import os
import signal

CHILD_STEPPED = signal.SIGRTMIN + 3
"""Tells a rank that one of its children has stepped an optimizer."""

_PARTINGS, _LISTENING = range(2)


class Link:
    """Only the rank writes to it. Any of its descendants can open it by its path."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid, self._descriptor = pid, descriptor
        with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return Link, (self.pid, self._descriptor)

    @property
    def partings(self) -> int:
        """How many trainings the rank has started."""
        return self._words[_PARTINGS]

    def count_parting(self) -> None:
        self._words[_PARTINGS] += 1

    @property
    def listening(self) -> bool:
        """Whether the rank has a handler for `CHILD_STEPPED`, which would otherwise kill it."""
        return bool(self._words[_LISTENING])

    @listening.setter
    def listening(self, value: bool) -> None:
        self._words[_LISTENING] = value


@functools.cache
def own() -> Link:
    """This rank's. It lasts as long as the process, since children may outlast a job."""
    descriptor = os.memfd_create("hvdrl")
    os.ftruncate(descriptor, 16)
    return Link(os.getpid(), descriptor)
