"""Looks into and holds on to objects of any kind."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hvdrl.base.frames import is_installed

ENVIRONMENT_USES = ("reset", "step")


def attributes(thing: object) -> list[tuple[str, Any]]:
    """Those that it stores, read without calling its code."""
    slots = [name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ())]
    found = []
    for name in ["__dict__", *(name for name in slots if not name.startswith("__"))]:
        with suppress(AttributeError):
            value = object.__getattribute__(thing, name)
            found += list(value.items()) if name == "__dict__" else [(name, value)]
    return found


@contextmanager
def not_collecting() -> Iterator[None]:
    """Inside, the garbage collector does not run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reference(thing: object) -> Callable[[], Any]:
    """A weak one, if the thing takes one."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


def with_subclasses(kind: type) -> list[type]:
    """The class and all that derive from it, however deep."""
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(found for child in children for found in with_subclasses(child))]


def module_of(kind: type) -> str:
    """Its module's name. A class that SWIG has made has none."""
    return str(getattr(kind, "__module__", "builtins"))


def is_users(kind: type) -> bool:
    """Whether the class is the user's own, and not Python's or an installed library's."""
    name = module_of(kind)
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (name not in sys.builtin_module_names and not is_installed(file))


def is_environment(kind: type) -> bool:
    """Whether it has a `reset` and a `step`, and is no optimizer or scheduler."""
    bases = kind.__mro__
    steps_weights = any(module_of(base).startswith("torch.optim.") for base in bases)
    return not steps_weights and all(any(name in vars(base) for base in bases) for name in ENVIRONMENT_USES)


class WeakById:
    """A map that keeps no key alive. torch's own would call a key's `__getattr__`, which may be a proxy's."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[Any]:
        return iter([key for ref, _ in list(self._entries.values()) if (key := ref()) is not None])

    def __getitem__(self, key: object) -> Any:
        return self._entries[id(key)][1]

    def __setitem__(self, key: object, value: Any) -> None:
        entries, ident = self._entries, id(key)
        entries[ident] = weakref.ref(key, lambda ref: entries.pop(ident, None)), value

    def get(self, key: object, default: Any = None) -> Any:
        return self._entries.get(id(key), (None, default))[1]

    def pop(self, key: object) -> Any:
        return self._entries.pop(id(key), (None, None))[1]
