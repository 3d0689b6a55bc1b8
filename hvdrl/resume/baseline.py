"""All that the script holds as a loop begins. A later launch holds the same under the same paths.

A path is a row of steps: a name for an attribute or a variable, a number for a place, and a key in a tuple.
"""

import functools
import gc
import pickle
import time
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from hvdrl.base.frames import is_installed
from hvdrl.base.objects import attributes, module_of
from hvdrl.resume import access, blocks, kinds
from hvdrl.resume.decoder import Gone
from hvdrl.resume.encoder import describe, is_dense
from hvdrl.resume.kinds import Kind
from hvdrl.resume.variables import Variables
from hvdrl.sync.walk import MODULE_INTERNALS

Path = tuple[Any, ...]
MISSING: Any = object()

_OF_TORCH = MODULE_INTERNALS - {"training", "_parameters", "_buffers", "_modules"}
_UNSHOWN = ("_parameters", "_buffers", "_modules", "cell_contents")
_access = kinds.by_class(access.of)


class Node:
    """One object, and what it held."""

    __slots__ = ("access", "attrs", "items", "kind", "mark", "parent", "steps", "thing")

    def __init__(self, thing: Any, parent: "Node | None", steps: Path) -> None:
        self.thing, self.parent, self.steps = thing, parent, steps
        self.kind = Kind.OBJECT if isinstance(thing, Variables) else kinds.kind_of(type(thing))
        self.access: access.Access | None = None
        self.attrs: dict[str, Any] = {}
        self.items: Any = None
        self.mark: Any = None
        """Changes with whatever state is not in attributes and items."""

    def lineage(self) -> Iterator["Node"]:
        """This one, and then each that leads to it."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def path(self) -> Path:
        return tuple(step for node in reversed(list(self.lineage())) for step in node.steps)


class Baseline:
    """It keeps all these objects alive."""

    def __init__(
        self,
        roots: Iterable[Mapping[str, Any]],
        stops: Callable[[Any], bool],
        forgotten: Collection[Any] = (),
    ) -> None:
        """An object has its shortest path from the first group of `roots` that leads to it.

        What `stops` is saved in another way. What is `forgotten`, an object or a variable's name, is not saved.
        """
        self.began = time.monotonic()
        self.excused: set[int] = set()
        """The ids of the objects that have another way to save what cannot be saved under them."""
        self.forgotten = {own if isinstance(own, str) else id(own): own for own in forgotten}
        self.nodes: dict[int, Node] = {}
        self.stopped: list[Node] = []
        self.roots: dict[str, Any] = {}
        self._namespaces: dict[int, Variables] = {}
        self._stops = stops
        for group in roots:
            own = {name: self._wrapped(thing) for name, thing in group.items()}
            self.roots |= own
            queue: deque[Node] = deque()
            for name, thing in own.items():
                self._reach(thing, None, (name,), queue)
            while queue:
                self._enter(queue.popleft(), queue)

    def find(self, path: Path) -> Node:
        """Raises `Gone` if nothing is there."""
        thing = self.roots.get(path[0], MISSING)
        for step in path[1:]:
            thing = self._child(self._wrapped(thing), step)
        if (node := self.nodes.get(id(self._wrapped(thing)))) is None:
            raise Gone(shown(path))
        return node

    def _child(self, thing: Any, step: Any) -> Any:
        node = self.nodes.get(id(thing))
        if isinstance(step, str):
            return node.attrs.get(step, MISSING) if node else MISSING
        items = thing if isinstance(thing, tuple) else node and node.items
        if isinstance(step, tuple):
            return items.get(step[0], MISSING) if isinstance(items, dict) else MISSING
        row = list(items.values()) if isinstance(items, dict) else items or ()
        return row[step] if step < len(row) else MISSING

    def _wrapped(self, thing: Any) -> Any:
        """The globals of a module are variables, and not a dictionary's items."""
        if type(thing) is dict and "__name__" in thing and ("__builtins__" in thing or "__spec__" in thing):
            return self._namespaces.setdefault(id(thing), Variables(thing))
        return thing

    def _reach(self, thing: Any, parent: Node | None, steps: Path, queue: deque[Node]) -> None:
        kind = kinds.kind_of(type(thing))
        if kind is Kind.TUPLE:
            for place, item in enumerate(thing) if isinstance(thing, tuple) else ():
                if type(item) not in kinds.PLAIN and id(item) not in self.nodes:
                    self._reach(item, parent, (*steps, place), queue)
        elif kind is not Kind.PLAIN and id(thing := self._wrapped(thing)) not in self.nodes:
            queue.append(node := Node(thing, parent, steps))
            self.nodes[id(thing)] = node

    def _enter(self, node: Node, queue: deque[Node]) -> None:
        thing = node.thing
        if id(thing) in self.forgotten or self._stops(thing):
            node.kind = Kind.HANDLE
            self.stopped += [node] * (id(thing) not in self.forgotten)
            return
        node.access = _access(type(thing))
        if node.access is None:
            node.attrs, node.items = attributes_of(node), items_of(node)
        node.mark = mark_of(node)
        if (
            node.kind is Kind.OPAQUE
            and node.mark is None
            and hasattr(thing, "__next__")
            and module_of(type(thing)) in ("builtins", "itertools")
        ):
            node.kind, node.items = (
                Kind.FIXED,
                gc.get_referents(thing),
            )  # It passes on what another iterator gives.
        for name, value in node.attrs.items():
            if name not in self.forgotten:
                self._reach(value, node, (name,), queue)
        if isinstance(node.items, dict):
            for place, (key, value) in enumerate(node.items.items()):
                self._reach(value, node, ((key,) if type(key) in (str, int) else place,), queue)
        elif node.items and not isinstance(thing, set) and not kinds.PLAIN.issuperset(map(type, node.items)):
            for place, value in enumerate(node.items):
                self._reach(value, node, (place,), queue)


def attributes_of(node: Node) -> dict[str, Any]:
    """As they are now."""
    thing = node.thing
    if node.kind is Kind.OBJECT:
        return _stored(thing)
    if node.kind in (Kind.ARRAY, Kind.TENSOR):
        return {} if (base := _base(thing)) is None else {"base": base}
    if node.kind is not Kind.FIXED:
        return {}
    if isinstance(thing, types.MethodType):
        return {"self": thing.__self__, "function": thing.__func__}
    if isinstance(thing, functools.partial):
        return {"function": thing.func, "args": thing.args, "keywords": thing.keywords}
    if isinstance(thing, types.ModuleType):
        return {"globals": object.__getattribute__(thing, "__dict__")}
    if not isinstance(thing, types.FunctionType):
        return {}
    if is_installed(thing.__code__.co_filename) or str(thing.__globals__.get("__name__")).startswith(
        "hvdrl."
    ):
        return {"wrapped": vars(thing).get("__wrapped__")}
    cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
    return cells | {"globals": thing.__globals__, "defaults": thing.__defaults__, "attributes": vars(thing)}


def items_of(node: Node) -> Any:
    """As they are now: a dictionary, a list, or None for what is no container."""
    thing = node.thing
    if node.kind is Kind.ARRAY:
        return list(thing.flat) if thing.dtype == object and _base(thing) is None else None
    base = kinds.container_of(type(thing)) if node.kind is Kind.OBJECT else None
    if base not in kinds.CONTAINERS:
        return None
    return dict(list(base.items(thing))) if issubclass(base, dict) else list(base.__iter__(thing))


def mark_of(node: Node) -> Any:
    """As it is now. None if there is no such state, or no way to tell."""
    thing = node.thing
    if node.access:
        return _digest(node.access.read(thing))
    if node.kind in (Kind.ARRAY, Kind.TENSOR):
        if node.kind is Kind.TENSOR and not is_dense(thing):
            return "lazy" if torch.nn.parameter.is_lazy(thing) else _digest(thing)
        return (describe(thing), blocks.names(blocks.flat(thing))) if has_content(node) else None
    if node.kind is Kind.GENERATOR and not thing.gi_running:
        frame = thing.gi_frame
        held = frame.f_locals.values() if frame else ()
        return frame and frame.f_lasti, [own if type(own) in (int, str) else id(own) for own in held]
    return _digest(thing) if node.kind is Kind.OPAQUE else None


def has_content(node: Node) -> bool:
    """Whether an array or a tensor has memory of its own that the loop can write to."""
    thing = node.thing
    if _base(thing) is not None:
        return False
    if node.kind is Kind.ARRAY:
        return bool(thing.flags.writeable) and not thing.dtype.hasobject
    return is_dense(thing) and not any(
        size > 1 and not step for size, step in zip(thing.shape, thing.stride(), strict=True)
    )


def shown(path: Path) -> str:
    """For a message."""
    steps = [step for step in path[1:] if step not in _UNSHOWN and step != "globals"]
    inside_torch = {place + 1 for place, step in enumerate(path[1:]) if step in _UNSHOWN}
    named = [path[place + 1] for place in inside_torch if place + 1 < len(path)]
    text = "".join(
        f".{step}"
        if isinstance(step, str)
        else f"[{step}]"
        if isinstance(step, int)
        else f".{step[0]}"
        if step in named
        else f"[{step[0]!r}]"
        for step in steps
    )
    return text.removeprefix(".") if path[0].endswith(":") else path[0] + text


def _stored(thing: Any) -> dict[str, Any]:
    if isinstance(thing, Variables):
        return thing.read()
    kind = type(thing)
    if kind is types.CellType:
        return {name: getattr(thing, name) for name in ["cell_contents"] if _is_filled(thing)}
    if issubclass(kind, type):
        own = vars(thing).items() if kinds.is_scripts(thing) else ()
        return {name: value for name, value in own if not name.startswith(("__", "_abc"))}
    if kind in kinds.CONTAINERS:
        return {}
    found = dict(attributes(thing))
    if issubclass(kind, torch.nn.Module):
        found = {name: value for name, value in found.items() if name not in _OF_TORCH}
    if issubclass(kind, torch.jit.ScriptModule):
        found = {"training": thing.training, **thing.state_dict(keep_vars=True)}
    return found | {"__class__": kind} if kinds.is_scripts(kind) else found


def _is_filled(cell: types.CellType) -> bool:
    return bool(gc.get_referents(cell))


def _base(thing: Any) -> Any:
    """The array or tensor of which this one is a view."""
    if isinstance(thing, np.ndarray):
        return thing.base if isinstance(thing.base, np.ndarray) and thing.base.flags.writeable else None
    return None if torch.nn.parameter.is_lazy(thing) or thing.requires_grad else thing._base


def _digest(thing: Any) -> bytes | None:
    found = xxh3_128()
    try:
        found.update(pickle.dumps(thing, 5, buffer_callback=lambda buffer: found.update(buffer.raw())))
    except Exception:  # A `__reduce__` may raise anything.
        return None
    return found.digest()
