"""The loops that the running code is in. They are the cycles among its jumps, so they need no source."""

import dis
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from types import CodeType, FrameType
from typing import NamedTuple

from hvdrl.base.frames import user_frames

Stack = tuple[tuple[CodeType, int], ...]
"""The user's running code, outermost first: each function with the offset of its instruction."""
_Edges = Mapping[int, list[int]]

_NO_NEXT = ("RETURN_V", "RETURN_C", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")


@dataclass(frozen=True)
class Loop:
    """A `for`, a `while` or a comprehension, with the calls that have led to it."""

    callers: Stack
    code: CodeType
    offsets: frozenset[int]
    thread: int = field(default_factory=threading.get_ident, compare=False)

    def __str__(self) -> str:
        start = min(self.offsets)
        line = next(line for _, end, line in self.code.co_lines() if end > start and line)
        return f"{self.code.co_filename}:{line}"

    def frame(self) -> FrameType | None:
        """The one that runs it now, in this thread."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not (frame.f_code is self.code and frame.f_lasti in self.offsets):
            frame = frame.f_back
        return frame

    def is_left(self) -> bool:
        """Whether its thread is running code that is not in the loop. Other threads cannot tell."""
        return self.frame() is None and threading.get_ident() == self.thread

    def is_in_a_turn(self) -> bool:
        """Whether the running code is in its body, and not in the generator that it loops over."""
        frame, instructions = self.frame(), _flow(self.code).instructions
        return frame is not None and any(
            instructions[offset].opname not in ("FOR_ITER", "EXTENDED_ARG")
            for offset in (*range(min(self.offsets), frame.f_lasti + 1, 2), frame.f_lasti)
        )

    def holds(self, stack: Stack) -> bool:
        """Whether that code ran in the loop."""
        return any(code is self.code and offset in self.offsets for code, offset in stack)

    def is_outside(self, other: "Loop") -> bool:
        """Whether it holds the other, if both hold the running code."""
        return (len(self.callers), -len(self.offsets)) < (len(other.callers), -len(other.offsets))

    def can_end_early(self) -> bool:
        """Whether there is more than one way out of it, other than by an exception."""
        instructions, jumps, _, _ = _flow(self.code)
        goals = self.offsets | {at for at, found in instructions.items() if found.opname.startswith("RETURN")}
        exits = [target for offset in self.offsets for target in jumps[offset] if target not in self.offsets]
        return sum(not goals.isdisjoint(_reached(jumps, [at], instructions.keys())) for at in exits) > 1

    def targets(self, frame: FrameType) -> list[str]:
        """The variables that a `for` sets from its iterator, without `enumerate`'s count."""
        starts = [found for at, found in _flow(self.code).instructions.items() if found.offset == at]
        starts = [found for found in starts if found.opname != "EXTENDED_ARG"]
        place = next(place for place, found in enumerate(starts) if found.offset in self.offsets)
        if starts[place].opname != "FOR_ITER":
            return []
        stores = list(
            takewhile(lambda found: found.opname.startswith(("STORE_", "UNPACK_")), starts[place + 1 :])
        )
        names = [found.argval for found in stores if found.opname.startswith("STORE_")]
        names = [name for own in names for name in ([own] if isinstance(own, str) else own or ())]
        lines = {at: line for start, end, line in self.code.co_lines() for at in range(start, end, 2)}
        head = takewhile(
            lambda found: lines[found.offset] == lines[starts[place].offset], reversed(starts[:place])
        )
        loaded = [found.argval for found in head if found.opname in ("LOAD_GLOBAL", "LOAD_NAME")][-1:]
        counts = [(frame.f_builtins | frame.f_globals).get(name) for name in loaded] == [enumerate]
        return names[1:] if counts and len(names) > 1 else names

    def counters(self) -> list[str]:
        """The variables that it sets from its iterator, or to a sum."""
        instructions = _flow(self.code).instructions
        own = [instructions[at] for at in sorted(self.offsets) if instructions[at].offset == at]
        own = [found for found in own if found.opname not in ("EXTENDED_ARG", "UNPACK_SEQUENCE")]
        return [
            found.argval if isinstance(found.argval, str) else found.argval[0]
            for before, found in pairwise(own)
            if found.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL"))
            and (before.opname.endswith(("FOR_ITER", "_ADD")) or before.argrepr in ("+", "+="))
        ]


def here() -> Stack:
    """Where the user's code stands."""
    return tuple((frame.f_code, frame.f_lasti) for frame in user_frames())[::-1]


def around(outside: Stack = ()) -> list[Loop]:
    """The loops that the running code is in, outermost first, without those of the calls in `outside`."""
    stack = here()
    skipped = len(outside) if stack[: len(outside)] == outside else 0
    return [
        Loop(stack[:depth], stack[depth][0], offsets)
        for depth in range(skipped, len(stack))
        for offsets in _cycles(*stack[depth])
    ]


class _Flow(NamedTuple):
    """All by offset. An instruction has those of its caches too, since a frame may stand there."""

    instructions: dict[int, dis.Instruction]
    jumps: _Edges
    """Where the code can go next, if nothing raises."""
    forward: _Edges
    backward: _Edges


@functools.lru_cache(maxsize=256)
def _flow(code: CodeType) -> _Flow:
    bytecode = dis.Bytecode(code)
    starts, instructions = {found.offset: found for found in bytecode}, {}
    jumps, forward, backward = defaultdict(list), defaultdict(list), defaultdict(list)
    found = starts[0]
    for offset in range(0, len(code.co_code), 2):
        found = instructions[offset] = starts.get(offset, found)
        jumps[offset] = [] if found.opname.startswith(_NO_NEXT) else [offset + 2]
        jumps[offset] += [found.argval] * (offset in starts and found.opcode in (*dis.hasjrel, *dis.hasjabs))
    edges = [(offset, target) for offset, targets in jumps.items() for target in targets]
    for entry in getattr(bytecode, "exception_entries", ()):  # Python 3.10 has jumps for these.
        edges += [(offset, entry.target) for offset in range(entry.start, entry.end, 2)]
    for offset, target in edges:
        forward[offset].append(target)
        backward[target].append(offset)
    return _Flow(instructions, jumps, forward, backward)


@functools.lru_cache(maxsize=4096)
def _cycles(code: CodeType, offset: int) -> list[frozenset[int]]:
    """Outermost first. Without a loop's first instruction, the cycles that remain are the loops inside it."""
    flow, found = _flow(code), []
    region: Set[int] = flow.instructions.keys()
    while cycle := _reached(
        flow.backward, flow.backward[offset], _reached(flow.forward, flow.forward[offset], region)
    ):
        if offset not in cycle:
            break
        found.append(frozenset(cycle))
        region = cycle - {min(cycle)}
    return found


def _reached(edges: _Edges, starts: Iterable[int], region: Set[int]) -> set[int]:
    found, waiting = set(), list(starts)
    while waiting:
        if (offset := waiting.pop()) in region and offset not in found:
            found.add(offset)
            waiting += edges[offset]
    return found
