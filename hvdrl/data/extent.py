"""Guesses which of a script's loops is the training: the outermost that steps an optimizer and does not build it."""

import ast
import functools
import inspect
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hvdrl.base.frames import user_frames
from hvdrl.base.objects import attributes
from hvdrl.base.source import SourceLoop, loops_around

Stack = tuple[tuple[CodeType, int], ...]
"""The user's running code, outermost first: each function with its line."""

_FEW = 16


@dataclass
class Extent:
    """One loop of the running code."""

    path: Stack
    """The calls that led to it, and then its own first line."""
    loop: SourceLoop
    thread: int = field(default_factory=threading.get_ident)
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
        return threading.get_ident() == self.thread

    def is_in_a_turn(self) -> bool:
        """Whether the running code is in its body, and not in the generator that it loops over."""
        return any(code is self.path[-1][0] and line in self.loop.body for code, line in here())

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


class Use(NamedTuple):
    """An optimizer, with the code that built it and the code that stepped it."""

    optimizer: Any
    built: Stack
    stepped: Stack


def place() -> Hashable:
    """Stands for where all the running code is, and is quicker to get than `here`."""
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame is not None:
        found.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def stepping_again(left: Extent, uses: Sequence[Use], outside: Stack) -> Extent | None:
    """The outermost running loop that looks as if it will step these optimizers, and not build them anew."""
    if threading.get_ident() != left.thread:
        return None
    steps = {"step()"} | {code.co_name for use in uses for code, _ in use.stepped[len(left.path) - 1 :]}
    builds = {
        name
        for use in uses
        for name in (type(use.optimizer).__name__, *(code.co_name for code, _ in use.built))
    }
    ids, frames = {id(use.optimizer) for use in uses}, list(user_frames())[::-1]
    for extent in around(outside):
        frame = frames[len(extent.path) - 1]
        called, kept = _uses(extent.loop.node)
        if called & steps and not called & builds and not any(holds(extent, use.built) for use in uses):
            variables = {**frame.f_globals, **frame.f_locals}
            if any(_leads_to(variables.get(name), ids) for name in kept):
                return extent
    return None


@functools.lru_cache(maxsize=256)
def _uses(loop: ast.AST) -> tuple[set[str], set[str]]:
    """The functions that a loop calls, and the variables that it reads and never assigns."""
    nodes = list(ast.walk(loop))
    written = [(ast.unparse(node.func), node.args) for node in nodes if isinstance(node, ast.Call)]
    calls = [(text.rpartition(".")[2], args) for text, args in written if "env" not in text.lower()]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    called = {name for name, _ in calls} | {f"{name}()" for name, args in calls if not args}
    return called, {node.id for node in names} - assigned


def _leads_to(thing: object, ids: set[int]) -> bool:
    """Whether it is one of those objects, holds one, or is a function that uses one."""
    if inspect.isfunction(thing):
        parts = [thing.__globals__.get(name) for name in thing.__code__.co_names]
    elif type(thing) in (list, tuple):
        parts = thing[:_FEW]  # type: ignore[index]
    else:
        parts = [value for _, value in attributes(thing)]
    return not ids.isdisjoint(map(id, [thing, *parts]))
