"""The updates and the loading of normalisers, which together show what a rank has seen by itself."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from hvdrl.base.imports import namespaces
from hvdrl.base.patches import Patches
from hvdrl.sync import normalisers
from hvdrl.sync.statistics import Statistics

_LIKELY = re.compile(r"running|normali[sz]|mean_?std|wrappers\.utils|utils\.statistics")


def install(patches: Patches, statistics: Statistics) -> Callable[[Iterable[Any]], None]:
    """Returns a function that follows the classes of the normalisers among some things."""
    followed: set[type] = set()

    def load(original: Callable[..., None], module: Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if normalisers.is_normaliser(module):
            statistics.note_loaded(module)

    def update(original: Callable[..., Any], normaliser: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(normaliser, *args, **kwargs)
        return statistics.updating(normaliser, partial(original, normaliser, *args, **kwargs))

    def follow(things: Iterable[Any]) -> None:
        kinds = {base for thing in things if normalisers.is_normaliser(thing) for base in type(thing).__mro__}
        if not followed:  # The script may yet unpickle one of a class that has no instance now.
            kinds |= {object, *filter(normalisers.builds_normalisers, _likely_classes())}
        # A module may be compiled, and says by itself when it is loaded.
        for kind in (kind for kind in kinds - followed if not issubclass(kind, Module)):
            for name in normalisers.updating_methods(kind) if hasattr(kind, "__weakref__") else ():
                patches.wrap(kind, name, update)
        followed.update(kinds)

    patches.wrap(Module, "_load_from_state_dict", load)
    return follow


def _likely_classes() -> list[type]:
    """The script's own, and those of the libraries' modules that are named for them."""
    installed, own = namespaces()
    likely = [names for names in installed if _LIKELY.search(str(names.get("__name__")))]
    return [
        value for names in own + likely for value in list(names.values()) if issubclass(type(value), type)
    ]
