"""The first use of an environment or a module. These patches last only while something waits for that."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from hvdrl.base.objects import ENVIRONMENT_USES, attributes, is_environment, with_subclasses
from hvdrl.base.patches import Patches
from hvdrl.intercept.methods import Watched
from hvdrl.sync.walk import script_variables

_BASES = [("gymnasium", "Env"), ("gymnasium.vector", "VectorEnv"), ("gym", "Env")]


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


def of_environments(used: Callable[[object, str], None], patches: Patches) -> None:
    """An environment is Gymnasium's, or something in the script's hands that has a `reset` and a `step`."""

    def looked_up(name: str, method: Any, environment: object) -> Any:
        used(environment, name)
        return method

    held = list(script_variables().values())
    held += [value for thing in held if not issubclass(type(thing), type) for _, value in attributes(thing)]
    kinds = {thing if issubclass(type(thing), type) else type(thing) for thing in held}
    for module, name in _BASES:
        if base := getattr(sys.modules.get(module), name, None):
            kinds.update(with_subclasses(base))
    for kind in {base for found in kinds if is_environment(found) for base in found.__mro__}:
        for name in ENVIRONMENT_USES:
            if inspect.isfunction(method := vars(kind).get(name)):
                patches.replace(kind, name, Watched(method, functools.partial(looked_up, name)))
