"""Finds a loop of updates that the ranks leave at different times, as PPO does at its KL limit.

Their steps still pair up, so nothing fails. But each is then averaged with a step of another iteration.
"""

import ast
import functools
import re
import sys
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hvdrl.base.frames import in_script, user_frames
from hvdrl.base.source import loops_around, names_in
from hvdrl.comm.group import Group

_EPISODE_ENDS = re.compile(r"done|terminal|terminated|truncated|over$|dead|dones", re.IGNORECASE)
_REMEMBERED = 4096


class _Exit(NamedTuple):
    code: CodeType
    counter: str
    line: int


class Breaks:
    """Follows the counter of the innermost such loop, if the script has one."""

    def __init__(self, group: Group, say: Callable[[str], None]) -> None:
        self.found = False
        self._group = group
        self._say = say
        self._exit: _Exit | None = None
        self._counts: deque[object] = deque(maxlen=_REMEMBERED)

    def look(self) -> None:
        """At an optimizer's first step."""
        for frame in filter(in_script, user_frames()):
            for loop in reversed(loops_around(frame)):
                if _plays_episodes(loop.node):
                    return
                if found := _exit_of(loop.node):
                    self._exit, first = _Exit(frame.f_code, *found), self._exit is None
                    return self.note_step() if first else None

    def note_step(self) -> None:
        if self._exit:
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and frame.f_code is not self._exit.code:
                frame = frame.f_back
            count = frame and frame.f_locals.get(self._exit.counter)
            self._counts.append(count if type(count) is int else None)

    def compare(self) -> None:
        """A collective. It shows where one rank's counter starts again while another's goes on."""
        ranks = self._group.gather("compare the loops", list(self._counts)).values()
        self._counts = deque(list(self._counts)[-1:], maxlen=_REMEMBERED)
        turns = pairwise(zip(*ranks, strict=False))
        if self._exit and not self.found and any(_part_ways(before, now) for before, now in turns):
            self.found = True
            self._say(
                f"The ranks take the `break` at {self._exit.code.co_filename}:{self._exit.line} at different "
                "times, so their steps are averaged with those of other iterations. Agree on it, as in "
                "`if hvdrl.any(kl > limit): break`."
            )


def _part_ways(before: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    if None in (*before, *now) or len(set(before)) > 1 or len(set(now)) == 1:
        return False
    return bool(min(now) <= before[0])


@functools.lru_cache(maxsize=256)
def _plays_episodes(loop: ast.AST) -> bool:
    """Whether it steps an environment. Each rank's episodes are meant to end at their own times."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", "") == "step"
        and "env" in ast.unparse(node.func).lower()
        for node in ast.walk(loop)
    )


@functools.lru_cache(maxsize=256)
def _exit_of(loop: ast.AST) -> tuple[str, int] | None:
    """The counter of a loop over a range, and the line at which it can be left early."""
    if not (
        isinstance(loop, ast.For)
        and isinstance(loop.target, ast.Name)
        and names_in(loop.iter) & {"range", "trange"}
    ):
        return None
    for test in ast.walk(loop):
        if isinstance(test, ast.If) and not any(map(_EPISODE_ENDS.search, names_in(test.test))):
            for node in test.body:
                if isinstance(node, (ast.Break, ast.Return)):
                    return loop.target.id, node.lineno
    return None
