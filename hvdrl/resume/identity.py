"""Tells which of a folder's loops the running one is, when a launch skips a loop that an earlier launch had.

Loops are taken in order unless the code shows that one is another. So an edit, or a time among the arguments, does not
make a job start over.
"""

import json
import os
import zlib
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from hvdrl.base import loops
from hvdrl.base.frames import is_installed, script_frames

FILE = "loop.json"
_PLAIN = (bool, int, float, str, os.PathLike, type, np.generic)


class Identity(NamedTuple):
    """Names and values are kept as checksums, since they may be secret."""

    places: list[list[int]]
    """The script's running functions, outermost first: each one's instructions, its place in them, and its name."""
    turns: dict[str, int]
    """The variables of the script's `for` loops around it."""
    calls: int
    """The script's functions that are running, with their plain arguments."""
    repeat: int
    """How many loops of this launch have had the same places and turns."""
    order: int
    """Its place among this launch's loops."""

    def as_bytes(self, finished: bool) -> bytes:
        return json.dumps(self._asdict() | {"finished": finished}).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Identity":
        """One of format 1 has no places."""
        found = {"places": []} | json.loads(data)
        return cls(*(found[name] for name in cls._fields))


def here(earlier: Collection[Identity]) -> Identity:
    """Of the loop that is about to start, after those of this launch."""
    frames = [frame for frame in script_frames() if not frame.f_code.co_name.endswith(("comp>", "<genexpr>"))]
    places = [
        [zlib.crc32(frame.f_code.co_code), frame.f_lasti, _checksum(frame.f_code.co_name)]
        for frame in reversed(frames)
    ]
    turns = dict(pair for loop in reversed(loops.around()) for pair in _turns(loop).items())
    calls = _checksum(
        [(frame.f_code.co_name, _arguments(frame)) for frame in frames[:-1] if _is_called(frame)]
    )
    repeat = sum((other.places, other.turns) == (places, turns) for other in earlier)
    return Identity(places, turns, calls, repeat, len(earlier) + 1)


class Stored(NamedTuple):
    """A loop that has checkpoints. One of format 1's first release has no identity."""

    identity: Identity | None
    finished: bool


def choose(own: Identity, stored: Mapping[int, Stored], taken: Collection[int]) -> int:
    """The loop's number in the folder. A new loop gets one that no other has."""
    alike = [number for number, loop in stored.items() if loop.identity and loop.identity[1:4] == own[1:4]]
    fitting = [
        (0 if not loop.identity else -1 - (number in alike) - (loop.identity[:3] == own[:3]), number)
        for number, loop in stored.items()
        if number not in taken and not _is_another(own, number, loop, alike == [number] and len(stored) > 1)
    ]
    if fitting:
        return min(fitting)[1]
    return max([*stored, *taken]) + 1 if own.order in stored or own.order in taken else own.order


def _is_another(own: Identity, number: int, loop: Stored, alone_has_its_values: bool) -> bool:
    if (other := loop.identity) is None:
        return number != own.order
    if any(own.turns.get(name, value) != value for name, value in other.turns.items()):
        return True
    pairs = [pair for pair in zip(own.places, other.places, strict=False) if pair[0][:2] != pair[1][:2]]
    if not pairs and len(own.places) == len(other.places):
        return own.repeat != other.repeat
    if not other.places or (pairs and pairs[0][0][0] != pairs[0][1][0]):  # The script has been edited.
        return own.order != other.order and not alone_has_its_values
    inner = own.places[-1][:2] != other.places[-1][:2]
    return inner or own.order != other.order or (loop.finished and own.calls != other.calls)


def _turns(loop: loops.Loop) -> dict[str, int]:
    frame = loop.frame()
    if frame is None or is_installed(loop.code.co_filename) or not loop.is_in_a_turn():
        return {}
    values = {name: frame.f_locals.get(name, frame.f_globals.get(name)) for name in loop.targets(frame)}
    return {name: _checksum(value) for name, value in values.items() if _is_plain(value)}


def _is_called(frame: FrameType) -> bool:
    return frame.f_code.co_name != "<module>"


def _arguments(frame: FrameType) -> list[Any]:
    code = frame.f_code
    values = (
        frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    )
    return list(filter(_is_plain, values))


def _is_plain(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return len(value) < 100 and all(item is None or _is_plain(item) for item in items)
    return isinstance(value, _PLAIN)


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
