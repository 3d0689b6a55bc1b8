"""torch's modules: when one is made, and when `torch.nn.init` fills a tensor with random numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hvdrl.base.patches import Patches
from hvdrl.sync.discovery import Discovery

_RANDOM_INITIALISERS = (
    "uniform_ normal_ trunc_normal_ xavier_uniform_ xavier_normal_ "
    "kaiming_uniform_ kaiming_normal_ orthogonal_ sparse_"
)


def install(patches: Patches, discovery: Discovery) -> None:
    """Tell `discovery` of both, so that every rank can get rank 0's values."""

    def make(original: Callable[..., None], module: Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            discovery.note_module(module)

    def initialise(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        tensor = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            discovery.note_initialised(tensor)
        return tensor

    patches.wrap(Module, "__init__", make)
    patches.wrap(Module, "__setstate__", make)  # `deepcopy` and unpickling skip `__init__`.
    for name in _RANDOM_INITIALISERS.split():
        patches.wrap(torch.nn.init, name, initialise)


def before_drawing(patches: Patches, refresh: Callable[[], None]) -> None:
    """Call back before any weights are drawn, which after a training are those of the next."""

    def refreshed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            refresh()
        return original(*args, **kwargs)

    for name in _RANDOM_INITIALISERS.split():
        patches.wrap(torch.nn.init, name, refreshed)
