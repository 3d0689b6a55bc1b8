"""Tells which of a folder's loops the running one is, when a launch skips a loop that an earlier launch had.

Loops are taken in order unless the code shows that one is another. So an edit, or a time among the arguments, does not
make a job start over.
"""

import ast
import functools
import json
import os
import sys
import zlib
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from hvdrl.base.frames import script_frames
from hvdrl.base.imports import namespaces
from hvdrl.resume import source

FILE = "loop.json"
_PLAIN = (bool, int, float, str, os.PathLike, type, np.generic)
_INLINED = sys.version_info >= (3, 12)  # Whether a comprehension runs in its function's frame.


class Identity(NamedTuple):
    """Text and values are kept as checksums, since they may be secret."""

    statements: list[int]
    """Those of the script that are running, innermost first."""
    turns: dict[str, int]
    """The variables of the script's `for` loops around it."""
    calls: int
    """The script's functions that are running, with their plain arguments."""
    repeat: int
    """How many loops of this launch have had the same statements and turns."""
    order: int
    """Its place among this launch's loops."""

    def as_bytes(self, finished: bool) -> bytes:
        return json.dumps(self._asdict() | {"finished": finished}).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Identity":
        found = json.loads(data)
        return cls(*(found[name] for name in cls._fields))


def here(earlier: Collection[Identity]) -> Identity:
    """Of the loop that is about to start, after those of this launch."""
    frames = [frame for frame in script_frames() if not frame.f_code.co_name.endswith(("comp>", "<genexpr>"))]
    statements = [_statement(frame) for frame in frames]
    turns = {name: value for frame in script_frames() for name, value in _turns(frame).items()}
    calls = _checksum(
        [(frame.f_code.co_name, _arguments(frame)) for frame in frames[:-1] if _is_called(frame)]
    )
    repeat = sum((other.statements, other.turns) == (statements, turns) for other in earlier)
    return Identity(statements, turns, calls, repeat, len(earlier) + 1)


class Stored(NamedTuple):
    """A loop that has checkpoints. One of format 1's first release has no identity."""

    identity: Identity | None
    finished: bool


def choose(own: Identity, stored: Mapping[int, Stored], taken: Collection[int]) -> int:
    """The loop's number in the folder. A new loop gets one that no other has."""
    fitting = [
        (0 if not loop.identity else -1 - (loop.identity[:3] == own[:3]), number)
        for number, loop in stored.items()
        if number not in taken and not _is_another(own, number, loop)
    ]
    if fitting:
        return min(fitting)[1]
    return max([*stored, *taken]) + 1 if own.order in stored or own.order in taken else own.order


def _is_another(own: Identity, number: int, loop: Stored) -> bool:
    if (other := loop.identity) is None:
        return number != own.order
    if any(own.turns.get(name, value) != value for name, value in other.turns.items()):
        return True
    if own.statements == other.statements:
        return own.repeat != other.repeat
    if not _present().issuperset(set(other.statements) - set(own.statements)):  # The script has been edited.
        return own.order != other.order
    inner = own.statements[:1] != other.statements[:1]
    return inner or own.order != other.order or (loop.finished and own.calls != other.calls)


def _present() -> set[int]:
    """The statements of all the user's code that is loaded."""
    files = {frame.f_code.co_filename for frame in script_frames()}
    files |= {
        str(names.get("__file__"))
        for names in namespaces()[1]
        if not str(names.get("__name__")).startswith("hvdrl.")
    }
    return {key for file in files if file.endswith(".py") for key in _statements(file).values()}


def _statement(frame: FrameType) -> int:
    around = [
        node for node in source.nodes_around(frame.f_code, frame.f_lineno) if isinstance(node, ast.stmt)
    ]
    return (
        _statements(frame.f_code.co_filename).get((around[-1].lineno, around[-1].col_offset), 0)
        if around
        else 0
    )


@functools.lru_cache(maxsize=1024)
def _statements(file: str) -> dict[tuple[int, int], int]:
    """By line and column. Two that read alike are told apart by their order."""
    seen: dict[str, int] = {}
    found = {}
    nodes = [node for node in ast.walk(source.tree(file)) if isinstance(node, ast.stmt)]
    for node in sorted(nodes, key=lambda node: node.lineno):
        text = ast.unparse(source.head(node))
        seen[text] = seen.get(text, 0) + 1
        found[node.lineno, node.col_offset] = _checksum((text, seen[text]))
    return found


def _turns(frame: FrameType) -> dict[str, int]:
    code = frame.f_code
    if code.co_name.endswith(("comp>", "<genexpr>")):
        names = [name for name in code.co_varnames if name.isidentifier()]
    else:
        nodes = source.nodes_around(code, frame.f_lineno)
        loops = [
            node for node in nodes if isinstance(node, ast.For) and frame.f_lineno >= node.body[0].lineno
        ]
        generators = [generator for node in nodes for generator in getattr(node, "generators", ())]
        names = [name for loop in [*loops, *generators * _INLINED] for name in _variables(loop)]
    values = {name: frame.f_locals.get(name) for name in names}
    return {name: _checksum(value) for name, value in values.items() if _is_plain(value)}


def _variables(loop: Any) -> list[str]:
    """Without `enumerate`'s count, which changes when the list has lost the items that are done."""
    target = loop.target
    if isinstance(target, ast.Tuple) and ast.unparse(loop.iter).startswith("enumerate("):
        target = target.elts[-1]
    return sorted(source.names_in(target))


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
