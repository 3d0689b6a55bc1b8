"""Looks into and holds on to objects of any kind."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def attributes(thing: object) -> list[tuple[str, Any]]:
    """Those that it stores, read without calling its code."""
    slots = [name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ())]
    found = []
    for name in ["__dict__", *(name for name in slots if not name.startswith("__"))]:
        with suppress(AttributeError):
            value = object.__getattribute__(thing, name)
            found += list(value.items()) if name == "__dict__" else [(name, value)]
    return found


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
