"""Reads the source of running code, to find a script's records and to tell its loops apart across launches."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def names_in(node: ast.AST) -> set[str]:
    """Of the variables and attributes that it mentions."""
    return {
        found.id if isinstance(found, ast.Name) else found.attr
        for found in ast.walk(node)
        if isinstance(found, (ast.Name, ast.Attribute))
    }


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


def _lines(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), (getattr(node, "end_lineno", None) or -1) + 1)
