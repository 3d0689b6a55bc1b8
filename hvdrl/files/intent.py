"""Guesses, from the script's source, whether a write is one that every rank makes."""

import ast
import functools
import linecache
import re
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from hvdrl.base import source
from hvdrl.base.frames import script_frames

_KNOW_THE_RANK = ("hvdrl", "horovod", "mpi4py")
_OWN_BARRIER = re.compile(r"\bhvd\.|COMM_WORLD|\bdist\w*\.barrier\(")
_LEAVING = (ast.Return, ast.Continue)
_Names = list[ast.expr]


class Intent(NamedTuple):
    """What the code around a write says of it."""

    guarded: bool = False
    """It is under a test of the rank, or the rank is put into the file's name."""
    share: bool = False
    """It is in a loop over this rank's share of some work."""


class _Signs(NamedTuple):
    guards: _Names
    in_text: _Names
    in_loops: _Names
    over_shard: bool


def of_write(path: str, numbers: Collection[int]) -> Intent:
    """On a rank above 0, which has these numbers in the job and on its host.

    A script that is written for DDP, and runs without it, takes every process for rank 0. So a name counts only if its
    value is this rank's.
    """
    guarded = share = False
    for frame in script_frames():
        signs = _signs(frame.f_code, frame.f_lineno)
        named = signs.in_text and any(int(found) in numbers for found in re.findall(r"\d{1,9}", path))
        guarded = guarded or _knows(frame, signs.guards + (signs.in_text if named else []), numbers)
        share = share or signs.over_shard or _knows(frame, signs.in_loops, numbers)
    return Intent(guarded, share)


def is_for_all_to_see() -> bool:
    """On rank 0: whether the other ranks may be waiting for this write, by other means than hvdrl's."""
    return any(
        _signs(frame.f_code, frame.f_lineno).guards or _has_own_barrier(frame.f_code.co_filename)
        for frame in script_frames()
    )


def _knows(frame: FrameType, names: _Names, numbers: Collection[int]) -> bool:
    for name in names:
        value = source.value_of(frame, name)
        if callable(value):
            home = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
            if home.startswith(_KNOW_THE_RANK):
                return True
        elif value is False or (type(value) is int and value and value in numbers):
            return True
    return False


@functools.lru_cache(maxsize=4096)
def _signs(code: CodeType, line: int) -> _Signs:
    around = source.nodes_around(code, line)
    tests = [node.test for node in around if isinstance(node, (ast.If, ast.IfExp))]
    tests += [
        node.test
        for node in source.statements_before(code, line)
        if isinstance(node, ast.If) and isinstance(node.body[-1], _LEAVING)
    ]
    heads = [source.head(node) for node in around if isinstance(node, ast.stmt)][-1:]
    texts = [node for head in heads for node in ast.walk(head) if isinstance(node, ast.JoinedStr)]
    # A file may be opened once, around such a loop.
    loops = around + [inner for node in around[::-1] if isinstance(node, ast.With) for inner in node.body]
    iterables = [iterable for node in loops for iterable in _iterables(node)]
    shares = _names_of_shares(code.co_filename)
    over_shard = any(not shares.isdisjoint(source.names_in(iterable)) for iterable in iterables)
    return _Signs(_rank_names(tests), _rank_names(texts), _rank_names(iterables), over_shard)


def _iterables(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.For):
        yield node.iter
    for generator in getattr(node, "generators", ()):
        yield generator.iter


def _rank_names(nodes: Collection[ast.AST]) -> _Names:
    return [
        found
        for node in nodes
        for found in ast.walk(node)
        if (isinstance(found, ast.Name) and source.RANK.search(found.id))
        or (isinstance(found, ast.Attribute) and source.RANK.search(found.attr))
    ]


@functools.lru_cache(maxsize=64)
def _names_of_shares(file: str) -> set[str]:
    """`hvdrl.shard`, and the variables that the file assigns its result to."""
    text = "".join(linecache.getlines(file))
    return {"shard", *re.findall(r"(\w+) *= *[\w.(]*\bshard\(", text)} if "hvdrl" in text else set()


@functools.lru_cache(maxsize=64)
def _has_own_barrier(file: str) -> bool:
    return bool(_OWN_BARRIER.search("".join(linecache.getlines(file))))
