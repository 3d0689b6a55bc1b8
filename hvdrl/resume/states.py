"""Reads the state of what a loop trains with, and writes it back in place."""

import io
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from hvdrl.data import streams
from hvdrl.sync import local, normalisers
from hvdrl.sync.copies import parameters

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Attributes:
    """Some attributes of an object, which hold plain data and are replaced whole.

    `names` maps each key in the checkpoint to its attribute, so that the attribute can be renamed later. A plain
    list is for an object that is not yours: its names are the keys, and those that it lacks are left out.
    """

    def __init__(self, owner: object, names: Mapping[str, str] | Iterable[str]) -> None:
        self.owner: Any = owner
        self._optional = not isinstance(names, Mapping)
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The attributes' values, by key."""
        return {
            key: getattr(self.owner, name)
            for key, name in self._names.items()
            if not self._optional or hasattr(self.owner, name)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the attributes. A tensor goes to the device of the one that it replaces."""
        for key, value in state.items():
            name = self._names.get(key, key)
            old = getattr(self.owner, name, None)
            if isinstance(old, Tensor) and isinstance(value, Tensor):
                value = value.to(old.device)
            setattr(self.owner, name, value)


class Shapes(Attributes):
    """A module whose state a library's own file holds. Only its shapes are recorded, and compared."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, [])
        self.module = module


class Pickled:
    """A library's own state, which only pickle can hold. Loading it runs code, as that library's own files do."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write = read, write

    def state_dict(self) -> dict[str, bytes]:
        """What `read` gives, as bytes."""
        torch.save(self._read(), data := io.BytesIO(), pickle_protocol=4)
        return {"pickle": data.getvalue()}

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        """Call `write` with it. Its tensors are on the CPU."""
        self._write(torch.load(io.BytesIO(state["pickle"]), "cpu", weights_only=False))


def unfold(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """A container or a plain object stands for the modules, optimizers and the like that it holds."""
    if _is_live(thing) or isinstance(thing, (Tensor, np.ndarray)):
        yield path, thing
    elif isinstance(thing, (dict, list, tuple, deque)) and _holds_live(thing):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from unfold(f"{path}[{key!r}]", item)
    elif isinstance(thing, (dict, list, deque, set)):
        yield path, thing
    elif hasattr(thing, "__dict__") and not isinstance(thing, type):
        live = {name: value for name, value in vars(thing).items() if _holds_live(value)}
        for name, value in live.items():
            yield from unfold(f"{path}.{name}", value)
        yield path, Attributes(thing, [name for name in vars(thing) if name not in live])
    else:
        raise TypeError(
            f"{path} is a {type(thing).__name__}, which cannot be restored in place. Keep counters in a "
            "dictionary of their own, and pass that."
        )


def is_shared(thing: Any) -> bool:
    """Whether the replica check has made it the same on all ranks, so that one copy will do."""
    return isinstance(thing, (Module, Optimizer)) and not local.is_any_of(thing)


def layout(things: Mapping[str, Any]) -> dict[str, str]:
    """What must be the same in a script that resumes."""
    found: dict[str, str] = {}
    for path, thing in things.items():
        if isinstance(thing, Shapes):
            found |= layout({path: thing.module})
        elif isinstance(thing, Module):
            tensors = {k: v for k, v in thing.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
            found |= {f"{path}.{key}": _shape(tensor) for key, tensor in tensors.items()}
        elif isinstance(thing, Optimizer):
            found[path] = f"{type(thing).__name__} of {len(parameters(thing))} tensors"
        else:
            found[path] = _shape(thing) if isinstance(thing, (Tensor, np.ndarray)) else "present"
    return found


def read(thing: Any) -> Any:
    """The thing's state, as plain data and tensors."""
    if hasattr(thing, "state_dict"):
        return thing.state_dict()
    if normalisers.has_usual_names(thing):
        moments = normalisers.read(thing)
        return moments.samples, moments.mean, moments.var
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    return streams.state(streams.of(thing)) if isinstance(thing, _GENERATORS) else thing


def write(thing: Any, state: Any) -> None:
    """Give the thing the state that `read` gave, without replacing the object."""
    if isinstance(thing, Module):
        state = OrderedDict(state)
        state._metadata = getattr(thing.state_dict(), "_metadata", None)
    if hasattr(thing, "state_dict"):
        thing.load_state_dict(state)
    elif normalisers.has_usual_names(thing):
        normalisers.write(thing, normalisers.Moments(samples=state[0], mean=state[1], var=state[2]))
    elif isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, _GENERATORS):
        streams.set_state(streams.of(thing), state)
    elif isinstance(thing, Tensor):
        thing.data.copy_(state)
    elif isinstance(thing, np.ndarray):
        thing[...] = state
    else:
        thing.clear()
        (thing.update if isinstance(thing, (dict, set)) else thing.extend)(state)


def fork(thing: Any, rank: int) -> None:
    """Give a generator numbers of its own, on a rank that has taken another's state."""
    if isinstance(thing, _GENERATORS):
        streams.fork(streams.of(thing), rank)


def _is_live(thing: Any) -> bool:
    """Whether other objects refer to it, so that it cannot be replaced by a copy."""
    return (
        hasattr(thing, "state_dict")
        or isinstance(thing, _GENERATORS)
        or normalisers.has_usual_names(thing)
        or (isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf)
    )


def _holds_live(thing: Any) -> bool:
    if isinstance(thing, (dict, list, tuple, deque)):
        return any(map(_holds_live, thing.values() if isinstance(thing, dict) else thing))
    return _is_live(thing)


def _shape(array: Any) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(array) else str(tuple(array.shape))
