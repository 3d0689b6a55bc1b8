"""Finds modules, optimizers, tensors and normalisers by following attributes, and names them by path."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from hvdrl.base.frames import user_frames
from hvdrl.sync.normalisers import is_normaliser

Roots = Iterable[tuple[str, Any]]

_DEPTH = 14
_WIDTH = 512  # A longer container holds data.
_VISITS = 200_000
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
    """Each thing under its shortest path. The order depends on the objects alone, so ranks agree on it.

    A module stands for its submodules, parameters and buffers. `parts` names what attributes do not show.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    queue = deque((path, thing, 0) for path, thing in roots)
    while queue and len(seen) < _VISITS:
        path, thing, depth = queue.popleft()
        kind = type(thing)  # Not isinstance, which would wake lazy proxies.
        if (
            issubclass(kind, _LEAVES)
            or id(thing) in seen
            or str(kind.__module__).partition(".")[0] in _OPAQUE
        ):
            continue
        seen[id(thing)] = thing
        if issubclass(kind, (torch.Tensor, torch.optim.Optimizer)):
            found.setdefault(path, thing)
            continue
        if issubclass(kind, torch.nn.Module) or is_normaliser(thing):
            found.setdefault(path, thing)
            if not issubclass(kind, torch.nn.Module):
                continue
        if depth < _DEPTH:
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
                if name not in _MODULE_INTERNALS and not isinstance(value, torch.Tensor):
                    yield f"{dot}.{name}", value
    elif issubclass(kind, dict):
        if dict.__len__(thing) <= _WIDTH:
            for position, (key, value) in enumerate(list(dict.items(thing))):
                yield f"[{key!r}]" if isinstance(key, (str, int)) else f"[#{position}]", value
    elif issubclass(kind, (list, tuple)):
        if len(thing) <= _WIDTH:
            yield from ((f"[{index}]", value) for index, value in enumerate(thing))
    else:
        slots = [name for cls in kind.__mro__ for name in getattr(cls, "__slots__", ())]
        for name in ["__dict__", *(name for name in slots if not name.startswith("__"))]:
            try:
                value = object.__getattribute__(thing, name)
            except AttributeError:
                continue
            pairs = list(value.items()) if name == "__dict__" else [(name, value)]
            yield from ((f".{key}", child) for key, child in pairs)


_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
