"""Guesses which of a script's loops is the training: the outermost that steps an optimizer and does not build it."""

import sys
import threading
from dataclasses import dataclass, field
from types import CodeType, FrameType

from hvdrl.base.frames import user_frames
from hvdrl.base.source import SourceLoop, loops_around

Stack = tuple[tuple[CodeType, int], ...]
"""The user's running code, outermost first: each function with its line."""


@dataclass
class Extent:
    """One loop of the running code."""

    path: Stack
    """The calls that led to it, and then its own first line."""
    loop: SourceLoop
    _thread: int = field(default_factory=threading.get_ident)
    _inside: dict[int, bool] = field(default_factory=dict)  # By offset, which is quicker to read than a line.

    def __str__(self) -> str:
        code, line = self.path[-1]
        return f"{code.co_filename}:{line}"

    def is_left(self) -> bool:
        """Whether its thread is running code that is not in the loop. Other threads cannot tell."""
        code = self.path[-1][0]
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is code:
                if frame.f_lasti not in self._inside:
                    self._inside[frame.f_lasti] = frame.f_lineno in self.loop.lines
                if self._inside[frame.f_lasti]:
                    return False
            frame = frame.f_back
        return threading.get_ident() == self._thread

    def is_outside(self, other: "Extent") -> bool:
        """Whether it holds the other, if both hold the running code."""
        return (len(self.path), self.path[-1][1]) < (len(other.path), other.path[-1][1])


def here() -> Stack:
    """Where the user's code stands."""
    return tuple((frame.f_code, frame.f_lineno) for frame in user_frames())[::-1]


def around(outside: Stack = ()) -> list[Extent]:
    """The loops that the running code is in, outermost first, without those of the calls in `outside`."""
    stack, frames = here(), list(user_frames())[::-1]
    skipped = len(outside) if stack[: len(outside)] == outside else 0
    return [
        Extent((*stack[:depth], (frame.f_code, loop.lines.start)), loop)
        for depth, frame in enumerate(frames)
        for loop in (loops_around(frame) if depth >= skipped else ())
    ]


def holds(extent: Extent, stack: Stack) -> bool:
    """Whether that code ran in a turn of the loop."""
    depth = len(extent.path) - 1
    if len(stack) <= depth or stack[:depth] != extent.path[:depth]:
        return False
    code, line = stack[depth]
    return code is extent.path[depth][0] and line in extent.loop.body
