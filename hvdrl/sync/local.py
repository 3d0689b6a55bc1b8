"""What a script has declared to be each rank's own. It holds for the process, inside a job or not."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.frames import call_site
from hvdrl.errors import UnsupportedError
from hvdrl.sync.copies import parameters, pieces
from hvdrl.sync.walk import walk

_KEPT = 256
_PLAIN = (bool, int, float, str, type(None))

_things = WeakIdKeyDictionary()  # Whether each was given itself, and not found in an object that was.
_containers: deque[Any] = deque(maxlen=_KEPT)  # They take no weak references.
_values: deque[str] = deque(maxlen=_KEPT)
_names: set[str] = set()


def declare(thing: Any) -> None:
    """Text counts both as a setting's value and as its name."""
    thing = thing.item() if isinstance(thing, np.generic) else thing
    if isinstance(thing, _PLAIN):
        _values.append(repr(thing))
        if isinstance(thing, str):
            _names.add(thing)
        return
    try:
        _things[thing] = True
    except TypeError:
        _containers.append(thing)
        _values.append(repr(thing) if isinstance(thing, tuple) and len(thing) <= _KEPT else "")
    given = isinstance(thing, (dict, list, tuple))
    for part in walk([("", thing)]).values():
        if hasattr(type(part), "__weakref__") and (given or not isinstance(part, Optimizer)):
            _things[part] = given or _things.get(part, False)


def holds(thing: object) -> bool:
    """Whether this very object was declared."""
    if hasattr(type(thing), "__weakref__") or isinstance(thing, np.ndarray):
        return thing in _things
    return any(thing is container for container in _containers)


def is_setting(name: str, value: Any) -> bool:
    """Whether a plain value, or its name, was declared."""
    return name in _names or repr(value) in _values


def ids() -> set[int]:
    """Of the declared things, and of the modules and tensors that they hold now."""
    return set(map(id, _parts(_things)))


def is_any_of(thing: Module | Optimizer) -> bool:
    """Whether it holds anything that is this rank's own."""
    return bool(_things) and not ids().isdisjoint(map(id, _parts([thing])))


def trains_alone(optimizer: Optimizer) -> bool:
    """Whether all that it trains is this rank's own, so that its gradients are not averaged."""
    if not _things:
        return False
    own = set(map(id, _parts(thing for thing, given in _things.items() if given)))
    flags = {id(param) in own for param in parameters(optimizer)}
    if len(flags) > 1:
        raise UnsupportedError(
            f"{call_site()}: one {type(optimizer).__name__} trains both parameters that were passed to hvdrl.local() "
            "and others, which all ranks share. Give the local ones an optimizer of their own, or make them a copy."
        )
    return flags == {True}


def _parts(things: Iterable[Any]) -> Iterator[Any]:
    for thing in list(things):
        yield thing
        if isinstance(thing, (Module, Optimizer, Tensor)):
            yield from (piece for _, piece in pieces("", thing, attributes=True))
        if isinstance(thing, Module):
            yield from thing.modules()
