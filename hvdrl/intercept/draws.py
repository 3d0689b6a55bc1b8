"""The functions that draw from a global stream, where the end of a plain training loop has to be noticed.

They stay what they are, since compilers know them by identity. Instead, their modules get a class that sees each of
their names being looked up. The same class hands out the stand-ins for generators.
"""

import importlib
import random
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from hvdrl.base.frames import in_script, package_of
from hvdrl.base.imports import namespaces
from hvdrl.base.patches import Patches
from hvdrl.intercept.generators import NOT_DRAWS, STAND_INS

# The seeds that these give to a generator are part of their results, as in `frame.sample(random_state=0)`.
_NUMERIC = frozenset(
    {"hvdrl", "torch", "numpy", "scipy", "sklearn", "pandas", "numba", "dill", "cloudpickle"}
)
_TORCH_DRAWS = "rand randn randint randperm multinomial normal bernoulli rand_like randn_like randint_like"
_GLOBALS = {random: vars(random)["_inst"], np.random: np.random.mtrand._rand}


def install(patches: Patches, refresh: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that also reaches what the script has imported by name since."""

    def looked_up(value: Any, frame: FrameType) -> Any:
        if not torch.compiler.is_compiling():
            refresh()
        return value

    def refreshed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        refresh()
        return original(*args, **kwargs)

    def rebind() -> None:
        for names in namespaces()[1]:
            module = sys.modules.get(names.get("__name__", ""))
            if module is None or module.__name__.partition(".")[0] in _NUMERIC:
                continue
            for name, value in list(names.items()):
                if id(value) in stand_ins:
                    patches.replace(module, name, stand_ins[id(value)])
                elif id(value) in by_name:
                    patches.replace(module, name, _Draw(value, patches.wrapped(value, refreshed)))

    stand_ins = {id(kind): stand_in for kind, stand_in in STAND_INS.items()}
    draws = {
        module: [name for name, value in vars(module).items() if _is_draw(name, value, stream)]
        for module, stream in _GLOBALS.items()
    }
    by_name = {id(vars(module)[name]) for module, names in draws.items() for name in names}
    _watch(patches, random, dict.fromkeys(draws[random], looked_up))
    _watch(
        patches,
        np.random,
        dict.fromkeys(draws[np.random], looked_up) | {"RandomState": _for_seeds, "Generator": _for_script},
    )
    _watch(patches, torch, dict.fromkeys(_TORCH_DRAWS.split(), looked_up) | {"Generator": _for_seeds})
    for name in ("randint", "randrange", "choice", "choices", "shuffle", "sample", "uniform", "gauss"):
        patches.wrap(random.Random, name, refreshed)
    rebind()
    return rebind


def _is_draw(name: str, value: Any, stream: object) -> bool:
    return getattr(value, "__self__", None) is stream and name not in NOT_DRAWS


def _for_seeds(kind: type, frame: FrameType) -> type:
    plain = package_of(frame) in _NUMERIC or package_of(frame) in sys.stdlib_module_names
    return kind if plain else STAND_INS.get(kind, kind)


def _for_script(kind: type, frame: FrameType) -> type:
    return STAND_INS.get(kind, kind) if in_script(frame) else kind


def _watch(patches: Patches, module: ModuleType, names: dict[str, Callable[[Any, FrameType], Any]]) -> None:
    values, before = vars(module), type(module)

    def watched(name: str) -> property:
        def get(module: ModuleType) -> Any:
            if name not in values:
                raise AttributeError(name)
            return names[name](values[name], sys._getframe(1))

        return property(
            get, lambda _, value: values.__setitem__(name, value), lambda _: values.__delitem__(name)
        )

    members: dict[str, Any] = {name: watched(name) for name in names}
    # cloudpickle and dill save a module by its name, but only one of the plain class.
    members["__reduce__"] = lambda module: (importlib.import_module, (module.__name__,))
    module.__class__ = type("module", (before,), members)
    patches.on_undo(lambda: setattr(module, "__class__", before))


class _Draw:
    """Takes the place of a function that a script has imported by name. It is saved as that function."""

    def __init__(self, original: Any, refreshed: Callable[..., Any]) -> None:
        self._original = original
        self._refreshed = refreshed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._refreshed(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._original.__self__, self._original.__name__)
