"""Reads the source of running code, for the guesses that values alone cannot support.

Code whose source cannot be read has no loops, no names and no guards.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hvdrl.base.frames import user_frames
from hvdrl.base.messages import log

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
RANK = re.compile(r"(^|_)rank(_|$)|^proc_id$|^is_(main|master|chief|global_zero)", re.IGNORECASE)


class SourceLoop(NamedTuple):
    """A `for`, a `while` or a comprehension."""

    lines: range
    body: range
    """Without the lines of a `for` itself, whose iterable is made before the first turn."""
    node: ast.AST


def loops_around(frame: FrameType) -> list[SourceLoop]:
    """Those that the frame is in now, outermost first."""
    return _loops(frame.f_code, frame.f_lineno)


def names_in(node: ast.AST) -> set[str]:
    """Of the variables and attributes that it mentions."""
    return {
        found.id if isinstance(found, ast.Name) else found.attr
        for found in ast.walk(node)
        if isinstance(found, (ast.Name, ast.Attribute))
    }


def statements_at(frame: FrameType) -> list[ast.stmt]:
    """The simple statements on the frame's line."""
    return _statements(frame.f_code, frame.f_lineno)


def statements_before(code: CodeType, line: int) -> list[ast.stmt]:
    """Those of this function that every way to the line passes through."""
    nodes = [tree(code.co_filename), *_descend(tree(code.co_filename), line)]
    own = max((place for place, node in enumerate(nodes) if isinstance(node, _SCOPES)), default=0)
    blocks = [getattr(node, name, None) for node in nodes[own:] for name in ("body", "orelse")]
    return [
        statement
        for block in blocks
        if isinstance(block, list) and any(line in _lines(statement) for statement in block)
        for statement in block
        if _lines(statement).stop <= line
    ]


def head(statement: ast.AST) -> ast.AST:
    """A statement without the blocks that it holds."""
    if isinstance(statement, ast.With):
        return ast.Tuple([item.context_expr for item in statement.items], ast.Load())
    if hasattr(statement, "body"):
        return getattr(statement, "iter", None) or getattr(statement, "test", None) or ast.Pass()
    return statement


def value_of(frame: FrameType, node: ast.AST, default: Any = None) -> Any:
    """Of a variable, or of its attributes and constant keys. Nothing else is evaluated."""
    try:
        if isinstance(node, ast.Name):
            return frame.f_locals[node.id] if node.id in frame.f_locals else frame.f_globals[node.id]
        if isinstance(node, ast.Attribute):
            return getattr(value_of(frame, node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = value_of(frame, node.value)
            return owner.get(node.slice.value, default) if isinstance(owner, dict) else default
    except Exception:  # A property may raise anything.
        return default
    return default


def mentions_rank(frame: FrameType) -> bool:
    """Whether the running statement seems to compute something from the rank."""
    return any(RANK.search(name) for statement in statements_at(frame) for name in names_in(statement))


def mentions(pattern: str) -> bool:
    """Whether the pattern is found in any file of the running code."""
    files = {frame.f_code.co_filename for frame in user_frames()}
    return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)


def guarded_by_rank() -> bool:
    """Whether the running code is under an `if` that tests the rank, so that other ranks may not be running it."""
    for frame in user_frames():
        if _is_guarded(frame.f_code, frame.f_lineno):
            log.debug(
                "guard: %s:%d is taken to be for some ranks only", frame.f_code.co_filename, frame.f_lineno
            )
            return True
    return False


@functools.lru_cache(maxsize=256)
def reassigned_attributes(file: str) -> frozenset[str]:
    """The attributes that this file assigns anywhere but to `self` in a constructor."""
    whole = tree(file)
    constructed = {
        id(node)
        for function in ast.walk(whole)
        if isinstance(function, ast.FunctionDef) and function.name == "__init__"
        for node in ast.walk(function)
    }
    return frozenset(
        node.attr
        for node in ast.walk(whole)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and id(node) not in constructed
    )


@functools.lru_cache(maxsize=64)
def tree(file: str) -> ast.AST:
    """The whole file, parsed."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It has been edited since it was run.
        return ast.Module([], [])


def _descend(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if line in _lines(child) or not hasattr(child, "lineno"):
            yield child
            yield from _descend(child, line)


def nodes_around(code: CodeType, line: int | None) -> list[ast.AST]:
    """The nodes of this function that hold the line, outermost first."""
    nodes = [node for node in _descend(tree(code.co_filename), line or 0) if hasattr(node, "lineno")]
    own = [
        place
        for place, node in enumerate(nodes)
        if isinstance(node, _SCOPES) and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if code.co_name.endswith(("comp>", "<genexpr>")):  # Its loop counts as one of the frame that runs it.
        return [node for node in nodes if not hasattr(node, "body") and not isinstance(node, _COMPREHENSIONS)]
    return nodes[own[-1] + 1 :] if own else nodes


def _lines(first: ast.AST, last: ast.AST | None = None) -> range:
    return range(getattr(first, "lineno", 0), (getattr(last or first, "end_lineno", None) or -1) + 1)


@functools.lru_cache(maxsize=4096)
def _loops(code: CodeType, line: int) -> list[SourceLoop]:
    found = []
    for node in nodes_around(code, line):
        if isinstance(node, (ast.For, ast.While)):
            found.append(SourceLoop(_lines(node, node.body[-1]), _lines(node.body[0], node.body[-1]), node))
        elif isinstance(node, _COMPREHENSIONS):
            found.append(SourceLoop(_lines(node), _lines(node), node))
    return [loop for loop in found if line in loop.lines]


@functools.lru_cache(maxsize=4096)
def _statements(code: CodeType, line: int) -> list[ast.stmt]:
    return [
        node for node in nodes_around(code, line) if isinstance(node, ast.stmt) and not hasattr(node, "body")
    ]


@functools.lru_cache(maxsize=4096)
def _is_guarded(code: CodeType, line: int) -> bool:
    tests = (node.test for node in nodes_around(code, line) if isinstance(node, (ast.If, ast.IfExp)))
    return any(RANK.search(name) for test in tests for name in names_in(test))
