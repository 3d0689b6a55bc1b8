"""Finds a loop of updates that the ranks leave at different times, as PPO does at its KL limit.

Their steps still pair up, so nothing fails. But each is then averaged with a step of another iteration.
"""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from hvdrl.base import loops
from hvdrl.base.frames import is_installed
from hvdrl.base.loops import Loop
from hvdrl.comm.group import Group

_REMEMBERED = 4096


class Breaks:
    """Follows the counters of the innermost loop that steps and can end early, if the script has one."""

    def __init__(self, group: Group, say: Callable[[str], None]) -> None:
        self.found = self.waiting = False
        """It is `waiting` to hear whether that loop uses an environment."""
        self._group = group
        self._say = say
        self._loop: Loop | None = None
        self._counters: list[str] = []
        self._seen: set[Loop] = set()
        self._counts: deque[list[int | None]] = deque(maxlen=_REMEMBERED)

    def look(self) -> None:
        """At an optimizer's first step. The outermost loop is left only once, which does no harm."""
        own = [loop for loop in loops.around() if not is_installed(loop.code.co_filename)]
        loop = next(filter(Loop.can_end_early, own[:0:-1]), None)
        if loop and loop not in self._seen:
            self._seen.add(loop)
            self._loop, self._counters, self.waiting = loop, loop.counters(), True
            self._counts.clear()
            self.note_step()

    def environment_used(self) -> None:
        """Each rank's episodes are meant to end at their own times."""
        if self._loop and self._loop.frame():
            self._loop, self.waiting = None, False

    def note_step(self) -> None:
        if self._loop:
            variables = frame.f_locals if (frame := self._loop.frame()) else {}
            self._counts.append(
                [n if type(n := variables.get(name)) is int else None for name in self._counters]
            )

    def compare(self) -> None:
        """A collective. It shows where one rank's counter starts again while another's goes on."""
        own = list(self._counts) if self._loop else []
        ranks = self._group.gather("compare the loops", own).values()
        self._counts, self.waiting = deque(own[-1:], maxlen=_REMEMBERED), False
        steps = [list(zip(*counts, strict=False)) for counts in zip(*ranks, strict=False)]
        if not self.found and any(any(map(_part_ways, before, now)) for before, now in pairwise(steps)):
            self.found = True
            self._say(
                f"The ranks leave the loop at {self._loop} at different times, so their steps are averaged with "
                "those of other iterations. Agree on its end, as in `if hvdrl.any(kl > limit): break`."
            )


def _part_ways(before: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    return None not in (*before, *now) and len(set(before)) == 1 and min(now) <= before[0] == max(now) - 1
