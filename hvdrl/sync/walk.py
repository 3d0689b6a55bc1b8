"""Finds modules, optimizers, tensors and normalisers by following attributes, and names them by path."""

import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.random._generator import Generator
from numpy.random.mtrand import RandomState

from hvdrl.base.frames import in_script, user_frames
from hvdrl.base.objects import attributes, module_of
from hvdrl.sync.normalisers import is_normaliser

Roots = Iterable[tuple[str, Any]]

_DEPTH = 14
_WIDTH = 512  # A longer container holds data.
_VISITS = 200_000
_FEW, _PROBES = 4, 500
_TORCH = (torch.Tensor, torch.optim.Optimizer, torch.nn.Module)
_GENERATORS = (torch._C.Generator, Generator, RandomState, random.Random)
_LEAVES = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    type,
    ModuleType,
    FunctionType,
    MethodType,
)
_OPAQUE = frozenset(
    {"hvdrl", "logging", "threading", "multiprocessing", "typing", "mlflow", "wandb", "_pytest"}
)


def walk(roots: Roots, parts: Callable[[object], list[Any]] = lambda agent: []) -> dict[str, Any]:
    """The modules, optimizers, tensors and normalisers of a `visit`."""
    return trainable(visit(roots, parts))


def trainable(things: Mapping[str, Any]) -> dict[str, Any]:
    """Those that may be part of a model."""
    return {
        path: thing
        for path, thing in things.items()
        if issubclass(type(thing), _TORCH) or is_normaliser(thing)
    }


def visit(roots: Roots, parts: Callable[[object], list[Any]] = lambda agent: []) -> dict[str, Any]:
    """Each object under its shortest path. The order depends on the objects alone, so ranks agree on it.

    A module stands for its submodules, parameters and buffers. `parts` names what attributes do not show.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    queue = deque((path, thing, 0) for path, thing in roots)
    while queue and len(seen) < _VISITS:
        path, thing, depth = queue.popleft()
        if id(thing) in seen or _is_leaf(thing):
            continue
        seen[id(thing)] = thing
        if path not in found or not issubclass(type(found[path]), _TORCH):  # Two frames may use one name.
            found[path] = thing
        if depth < _DEPTH and not issubclass(type(thing), (torch.Tensor, torch.optim.Optimizer)):
            queue.extend((path + step, child, depth + 1) for step, child in _children(thing))
            queue.extend((f"{path}.<{n}>", part, depth + 1) for n, part in enumerate(parts(thing)))
    return found


def stack_roots() -> Roots:
    """The variables of the user's running code."""
    scopes = {id(scope): scope for frame in user_frames() for scope in [frame.f_globals] if _is_script(scope)}
    for frame in reversed(list(user_frames())):  # A caller's `actor` is a helper's `net`.
        yield from _variables(frame.f_locals)
    for scope in scopes.values():
        yield from _variables(scope)


def script_variables() -> dict[str, Any]:
    """Those of the user's own running code, without the libraries'."""
    frames = list(filter(in_script, user_frames()))
    scopes = [*(frame.f_globals for frame in frames), *(frame.f_locals for frame in reversed(frames))]
    return {name: value for scope in scopes for name, value in _variables(scope)}


def function_roots(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Roots:
    """What a function can reach before it has made anything."""
    yield from ((f"argument {position}", value) for position, value in enumerate(args))
    yield from kwargs.items()
    if isinstance(function, MethodType):
        yield "self", function.__self__
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    for name, cell in zip(names, getattr(function, "__closure__", None) or (), strict=False):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    yield from _variables(getattr(function, "__globals__", {}))


def _is_script(scope: Mapping[str, Any]) -> bool:
    return "site-packages" not in str(scope.get("__file__"))


def _variables(scope: Mapping[str, Any]) -> Roots:
    return [(name, value) for name, value in list(scope.items()) if not str(name).startswith("__")]


def _children(thing: Any) -> Iterator[tuple[str, Any]]:
    kind = type(thing)
    if issubclass(kind, torch.nn.Module):
        for prefix, module in thing.named_modules():
            dot = f".{prefix}" if prefix else ""
            if prefix and is_normaliser(module):
                yield dot, module
            for name, value in list(vars(module).items()):
                if name not in MODULE_INTERNALS and not isinstance(value, torch.Tensor):
                    yield f"{dot}.{name}", value
    elif issubclass(kind, dict):
        if dict.__len__(thing) <= _WIDTH and not _is_data(list(dict.values(thing)), dict.keys(thing)):
            for position, (key, value) in enumerate(list(dict.items(thing))):
                yield f"[{key!r}]" if isinstance(key, (str, int)) else f"[#{position}]", value
    elif issubclass(kind, (list, tuple)):
        if len(thing) <= _WIDTH and not _is_data(thing):
            yield from ((f"[{index}]", value) for index, value in enumerate(thing))
    else:
        yield from ((f".{key}", child) for key, child in attributes(thing))


def _is_leaf(thing: object) -> bool:
    kind = type(thing)  # Not isinstance, which would wake lazy proxies.
    return issubclass(kind, _LEAVES) or module_of(kind).partition(".")[0] in _OPAQUE


def _is_data(items: Sequence[Any], keys: Iterable[Any] = ()) -> bool:
    """Whether it is a row of like things, such as episodes, of which the first and the last hold only numbers."""
    if len(items) <= _FEW or len(set(map(type, items))) > 1:
        return False
    if len({re.sub(r"\d+", "", key) for key in keys if isinstance(key, str)}) > 1:
        return False
    queue = deque([items[0], items[-1]])
    for _ in range(_PROBES):
        if not queue:
            return True
        thing = queue.popleft()
        if issubclass(type(thing), torch.Tensor):
            if thing.requires_grad and thing.is_leaf:
                return False
        elif issubclass(type(thing), (*_TORCH, *_GENERATORS)) or is_normaliser(thing):
            return False
        elif issubclass(type(thing), (list, tuple)) and len(thing) > _FEW:
            queue.extend([thing[0], thing[-1]])
        elif issubclass(type(thing), (list, tuple, dict)):
            queue.extend(islice(dict.values(thing) if issubclass(type(thing), dict) else thing, _PROBES))
        elif not _is_leaf(thing):
            queue.extend(part for _, part in attributes(thing))
    return False


MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
