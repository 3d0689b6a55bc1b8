"""Guesses, from the script's source, what it does with a loader."""

import ast
import functools
import re

from hvdrl.base.frames import in_script, package_of, user_frames
from hvdrl.base.source import loops_around, names_in, statements_at

_SHOWN = frozenset({"print", "info", "debug", "warning", "write", "add_text", "tqdm", "trange"})
_STATE = re.compile(r"hidden|state$|carry|^mems?$|memory|past|^hx?$", re.IGNORECASE)


def keeps_length(after_a_pass: bool) -> bool:
    """Whether the code that asks for a loader's length may size a schedule with it.

    It does not if it only shows or asserts the number, or divides by it after a pass, as for a mean.
    """
    frame = next(user_frames(), None)
    if frame is None or package_of(frame) in ("tqdm", "rich"):
        return False
    nodes = [node for statement in statements_at(frame) for node in ast.walk(statement)]
    unused = (ast.Assert, ast.Div) if after_a_pass else ast.Assert
    return not any(
        isinstance(node, unused) or (isinstance(node, ast.Call) and names_in(node.func) & _SHOWN)
        for node in nodes
    )


def carries_state() -> bool:
    """Whether the loop that asks for a batch passes a call's result to the same call in its next turn."""
    loops = next(filter(None, map(loops_around, filter(in_script, user_frames()))), [])
    return bool(loops) and _feeds_back(loops[-1].node)


@functools.lru_cache(maxsize=256)
def _feeds_back(loop: ast.AST) -> bool:
    return any(
        _STATE.search(name)
        for node in ast.walk(loop)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        for name in names_in(node.targets[0])
        & names_in(node.value) - names_in(getattr(loop, "target", ast.Pass()))
    )
