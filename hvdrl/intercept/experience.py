"""The first use of an environment or a module. These patches last only while something waits for that."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from hvdrl.base.objects import attributes, with_subclasses
from hvdrl.base.patches import Patches
from hvdrl.sync.walk import script_variables

_BASES = [("gymnasium", "Env"), ("gymnasium.vector", "VectorEnv"), ("gym", "Env")]
_USES = ("reset", "step")


class Switch:
    """Turns a group of patches on and off."""

    def __init__(self, job: Patches, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches: Patches | None = None
        job.on_undo(lambda: self.turn(False))

    def turn(self, on: bool) -> None:
        if on and not self._patches:
            self._install(patches := Patches())
            self._patches = patches
        elif self._patches and not on:
            patches, self._patches = self._patches, None
            patches.undo()


def of_modules(used: Callable[[Module], None], patches: Patches) -> None:
    """Not through a global hook, of which torch's compiler warns."""

    def call(original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            used(module)
        return original(module, *args, **kwargs)

    patches.wrap(Module, "_call_impl", call)


def of_environments(used: Callable[[], None], patches: Patches) -> None:
    """An environment is Gymnasium's, or something in the script's hands that has a `reset` and a `step`."""
    held = list(script_variables().values())
    held += [value for thing in held if not issubclass(type(thing), type) for _, value in attributes(thing)]
    kinds = {thing if issubclass(type(thing), type) else type(thing) for thing in held}
    for module, name in _BASES:
        if base := getattr(sys.modules.get(module), name, None):
            kinds.update(with_subclasses(base))
    for kind in {base for found in kinds if _is_environment(found) for base in found.__mro__}:
        for name in _USES:
            if inspect.isfunction(method := vars(kind).get(name)):
                patches.replace(kind, name, _Watched(method, used))


@functools.lru_cache(maxsize=1024)
def _is_environment(kind: type) -> bool:
    steps_weights = issubclass(kind, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler))
    return not steps_weights and all(any(name in vars(base) for base in kind.__mro__) for name in _USES)


class _Watched:
    """A method that says when it is looked up. A class that is pickled by value gets the plain one."""

    def __init__(self, method: Any, used: Callable[[], None]) -> None:
        self._method, self._used = method, used

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if instance is not None and not torch.compiler.is_compiling():
            self._used()
        return self._method.__get__(instance, kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._method], 0)
