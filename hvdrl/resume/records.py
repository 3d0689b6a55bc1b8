"""Finds the numbers with which a script keeps its record, such as `best`, so that a resumed launch goes on from them.

Without them the first epoch after a resume counts as the best so far, and its model replaces a better one. A record is
what `if score > best: best = score` assigns, or `best = max(best, score)`.
"""

import ast
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdrl.base.frames import assign, is_installed, script_frames
from hvdrl.base.messages import log
from hvdrl.resume import source

_MISSING = object()


class _Variable(NamedTuple):
    """Either a frame or a callback's object holds it."""

    node: ast.expr
    frame: FrameType | None
    owner: Any = None

    def read(self) -> Any:
        if self.frame:
            return source.value_of(self.frame, self.node, _MISSING)
        return getattr(self.owner, getattr(self.node, "attr", ""), _MISSING)

    def write(self, value: Any) -> None:
        node, frame = self.node, self.frame
        if isinstance(node, ast.Attribute):
            setattr(source.value_of(frame, node.value) if frame else self.owner, node.attr, value)
        elif isinstance(node, ast.Subscript) and frame:
            source.value_of(frame, node.value)[ast.literal_eval(node.slice)] = value
        elif isinstance(node, ast.Name) and frame:
            assign(frame, node.id, value)


class Records:
    """One loop's. Only those that have changed since it began are saved."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks = list(callbacks)
        self._at_start = {key: _plain(variable.read()) for key, variable in self._variables()}
        self.restored: list[str] = []

    def state_dict(self) -> dict[str, Any]:
        found = {key: variable.read() for key, variable in self._variables() if key in self._at_start}
        return {
            key: value
            for key, value in found.items()
            if _plain(value) not in (_MISSING, self._at_start[key]) and self._at_start[key] is not _MISSING
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, variable in self._variables():
            if key in state and _plain(variable.read()) is not _MISSING:
                log.debug("checkpoints: %s is taken for a record, and goes on from %s", key, state[key])
                old = variable.read()
                both = isinstance(old, torch.Tensor) and isinstance(state[key], torch.Tensor)
                variable.write(state[key].to(old.device) if both else state[key])
                self.restored.append(ast.unparse(variable.node))

    def _variables(self) -> Iterator[tuple[str, _Variable]]:
        seen_files = set()
        for frame in script_frames():
            code = frame.f_code
            file = os.path.basename(code.co_filename)
            for node in _in_function(code):
                yield f"{file}:{code.co_name}:{ast.unparse(node)}", _Variable(node, frame)
            for node in _in_file(code.co_filename) if file not in seen_files else ():
                root = next((found.id for found in ast.walk(node) if isinstance(found, ast.Name)), "")
                if frame.f_locals is frame.f_globals or root not in frame.f_locals:
                    yield f"{file}:{ast.unparse(node)}", _Variable(node, frame)
            seen_files.add(file)
        for place, callback in enumerate(self._callbacks):
            owner = getattr(callback, "__self__", callback)
            for node in _in_class(type(owner)):
                yield f"{place}:{type(owner).__name__}:{ast.unparse(node)}", _Variable(node, None, owner)


def _plain(value: Any) -> Any:
    """A number, or None for a record that has no value yet."""
    if isinstance(value, (np.number, np.ndarray, torch.Tensor)) and value.ndim == 0:
        return value.item()
    return value if value is None or type(value) in (bool, int, float) else _MISSING


@functools.lru_cache(maxsize=256)
def _in_function(code: CodeType) -> list[ast.expr]:
    """With those of the functions inside it, which may be callbacks."""
    functions = [
        node
        for node in ast.walk(source.tree(code.co_filename))
        if isinstance(node, ast.FunctionDef)
        and node.name == code.co_name
        and code.co_firstlineno <= node.lineno
    ]
    return _targets(min(functions, key=lambda node: node.lineno)) if functions else []


@functools.lru_cache(maxsize=64)
def _in_file(file: str) -> list[ast.expr]:
    return _targets(source.tree(file))


def _in_class(kind: type) -> list[ast.expr]:
    files = {
        function.__code__.co_filename
        for base in kind.__mro__
        for function in vars(base).values()
        if inspect.isfunction(function) and not is_installed(function.__code__.co_filename)
    }
    nodes = (node for file in sorted(files) for node in _in_file(file))
    return [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]


def _targets(tree: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            assigned = [target for statement in node.body for target in _assigned(statement)]
            compared = {
                ast.unparse(part)
                for test in ast.walk(node.test)
                if isinstance(test, ast.Compare)
                and isinstance(test.ops[0], (ast.Gt, ast.GtE, ast.Lt, ast.LtE))
                for part in ast.walk(test)
                if isinstance(part, ast.expr)
            }
            found += assigned if any(ast.unparse(target) in compared for target in assigned) else []
        elif isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call):
            given = set(map(ast.unparse, call.args)) if ast.unparse(call.func) in ("max", "min") else set()
            found += [target for target in node.targets if ast.unparse(target) in given]
    return list({ast.unparse(target): target for target in found}.values())


def _assigned(statement: ast.stmt) -> list[ast.expr]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [
        part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])
    ]
