"""Loads a checkpoint of format 1, which holds only what was named, each thing whole."""

import ast
import io
import pickle
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hvdrl.data import streams
from hvdrl.resume import kinds, trust
from hvdrl.resume.decoder import Source
from hvdrl.resume.states import Pickled
from hvdrl.sync import normalisers

RECORDS, LOGS, REMEMBERED = "script's records", "script's logs", "script's own "
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_REBUILDERS = {
    "builtins": "dict float frozenset int list range set slice",
    "collections": "OrderedDict defaultdict deque",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch": "Size device",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2",
}


def read(path: Path) -> Any:
    """One of its `.pt` files, with the tensors on the CPU."""
    return _decode(torch.load(path, map_location="cpu", weights_only=True))


def write(thing: Any, state: Any, source: Source) -> None:
    """Give the thing its state, without replacing the object."""
    if isinstance(thing, torch.nn.Module):
        state = OrderedDict(state)
        state._metadata = getattr(thing.state_dict(), "_metadata", None)
    if isinstance(thing, Pickled):
        state = {"state": _unpickle(state["pickle"], thing.modules, source)}
    if hasattr(thing, "load_state_dict"):
        thing.load_state_dict(state)
    elif normalisers.has_usual_names(thing):
        normalisers.write(thing, normalisers.Moments(samples=state[0], mean=state[1], var=state[2]))
    elif isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, kinds.STREAMS):
        streams.set_state(streams.of(thing), state)
    elif isinstance(thing, torch.Tensor):
        thing.data.copy_(state)
    elif isinstance(thing, np.ndarray):
        thing[...] = state
    else:
        thing.clear()
        (thing.update if isinstance(thing, (dict, set)) else thing.extend)(state)


def write_records(records: Mapping[str, Any], scopes: Mapping[str, Any], callbacks: list[Any]) -> list[str]:
    """The numbers such as `best`. A key is a file or a callback's place, maybe a function, and an expression.

    `scopes` are the script's `Variables`. Returns the keys of those that are not there any more.
    """
    gone = []
    for key, value in records.items():
        where, *_, expression = key.split(":", 2 if key.partition("[")[0].count(":") > 1 else 1)
        root, *steps = _steps(expression)
        if where.isdigit():
            owners = [{root: getattr(own, "__self__", own)} for own in callbacks[int(where) :][:1]]
        else:
            function = key.split(":")[1] + " "
            ordered = sorted(
                scopes.items(),
                key=lambda pair: (not pair[0].startswith(function), not pair[0].startswith("module ")),
            )
            owners = [scope for _, scope in ordered if root in scope.read()]
        try:
            _assign(owners[0], root, steps, value)
        except (LookupError, AttributeError):
            gone.append(expression)
    return gone


def _steps(expression: str) -> list[Any]:
    """A name for an attribute, and a key in a tuple."""

    def unfolded(node: ast.expr) -> list[Any]:
        if isinstance(node, ast.Attribute):
            return [*unfolded(node.value), node.attr]
        if isinstance(node, ast.Subscript):
            return [*unfolded(node.value), (ast.literal_eval(node.slice),)]
        return [ast.unparse(node)]

    return unfolded(ast.parse(expression, mode="eval").body)


def _assign(scope: Any, root: str, steps: list[Any], value: Any) -> None:
    if not steps:
        scope.set(root, value)
        return
    owner = (scope if isinstance(scope, dict) else scope.read())[root]
    for step in steps[:-1]:
        owner = owner[step[0]] if isinstance(step, tuple) else vars(owner)[step]
    if isinstance(steps[-1], tuple):
        owner[steps[-1][0]] = value
    else:
        setattr(owner, steps[-1], value)


def _unpickle(data: bytes, modules: tuple[str, ...], source: Source) -> Any:
    """Format 1 has no signature, so only arrays, containers and the library's own data classes are let in."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_own = f"{module}.".startswith(tuple(f"{own}." for own in modules)) and "." not in name
            if source.trusted or name in _REBUILDERS.get(module, "").split():
                return super().find_class(module, name)
            found = (
                super().find_class(module, name)
                if is_own or (module == "torch" and "." not in name)
                else None
            )
            if isinstance(found, torch.dtype) or (
                is_own and isinstance(found, type) and found.__module__ == module
            ):
                return found
            raise trust.refusal(source.path, f"{module}.{name}")

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    guarded: Any = types.SimpleNamespace(Unpickler=Unpickler, load=load, __name__="pickle")
    return torch.load(io.BytesIO(data), "cpu", guarded, weights_only=False)


def _decode(value: Any) -> Any:
    match value if isinstance(value, tuple) else None:
        case None:
            return value
        case "array" | "scalar" as kind, shape, dtype, raw:
            array = np.frombuffer(raw.numpy(), dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case "objects", shape, items:
            return np.fromiter(_decode(items), object).reshape(shape)
        case "bytes", raw:
            return raw.numpy().tobytes()
        case "dict" | "Counter" as kind, items:
            found = {_decode(key): _decode(item) for key, item in items}
            return found if kind == "dict" else Counter(found)
        case "deque", items, limit:
            return deque(_decode(items), limit)
    return _SEQUENCES[value[0]](list(map(_decode, value[1])))
