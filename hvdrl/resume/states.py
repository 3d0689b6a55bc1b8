"""The things that a loop names, and those among them that say for themselves what their state is."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from hvdrl.resume import kinds
from hvdrl.sync import normalisers
from hvdrl.sync.copies import parameters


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
    """A library's own state. It is saved as data where that is possible, and else as a pickle."""

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], object], modules: tuple[str, ...] = ()
    ) -> None:
        """The classes of `modules` only hold data, so a checkpoint of format 1 may name them."""
        self._read, self._write, self.modules = read, write, modules

    def state_dict(self) -> dict[str, Any]:
        """What `read` gives."""
        return {"state": self._read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call `write` with it."""
        self._write(state["state"])


class _Rest(Attributes):
    """What a plain object holds besides modules and the like."""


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
        yield path, _Rest(thing, [name for name in vars(thing) if name not in live])


def speaks_for_itself(thing: Any) -> bool:
    """Whether its `state_dict` is saved. That of a module or an optimizer shows nothing that its attributes do not."""
    has_extra = isinstance(thing, Module) and any(key.endswith("_extra_state") for key in thing.state_dict())
    return has_extra or (_has_state_dict(thing) and not isinstance(thing, (Module, Optimizer, _Rest)))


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


def _is_live(thing: Any) -> bool:
    """Whether other objects refer to it, so that it cannot be replaced by a copy."""
    return (
        _has_state_dict(thing)
        or isinstance(thing, kinds.STREAMS)
        or normalisers.has_usual_names(thing)
        or (isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf)
    )


def _has_state_dict(thing: Any) -> bool:
    return hasattr(type(thing), "state_dict") or "state_dict" in getattr(thing, "__dict__", ())


def _holds_live(thing: Any) -> bool:
    if isinstance(thing, (dict, list, tuple, deque)):
        return any(map(_holds_live, thing.values() if isinstance(thing, dict) else thing))
    return _is_live(thing)


def _shape(array: Any) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(array) else str(tuple(array.shape))
