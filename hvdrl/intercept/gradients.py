"""The `.grad` of a `Parameter`, and that of every tensor once an optimizer trains a plain one."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from hvdrl.base.frames import package_of
from hvdrl.base.patches import Patches
from hvdrl.sync.holders import Touches

_PLUMBING = ("torch", "hvdrl")


def install(patches: Patches, touches: Touches, reach: Callable[[torch.Tensor], None]) -> None:
    """Tell `touches` of each use. Before the script's first since a backward pass, call `reach`."""
    plain: Any = torch._C.TensorBase.grad
    read, write, watchers, unseen = plain.__get__, plain.__set__, touches.watchers, touches.unseen
    note, reach = torch.compiler.disable(touches.note), torch.compiler.disable(reach)

    def get(param: torch.Tensor) -> Any:
        if id(param) in unseen and package_of(sys._getframe(1)) not in _PLUMBING:
            reach(param)
        if watchers:
            note(param)
        return read(param)

    def put(param: torch.Tensor, value: Any = None) -> None:
        if watchers:
            note(param)
        write(param, value)

    def watch_plain() -> None:
        touches.watch_plain = lambda: None
        unwrapped = torch.overrides.get_default_nowrap_functions()  # Subclasses know `.grad` by its getter.
        unwrapped.add(watched.__get__)
        patches.on_undo(lambda: unwrapped.discard(watched.__get__))
        patches.replace(torch.Tensor, "grad", watched)

    watched = property(get, put, put, plain.__doc__)
    patches.replace(torch.nn.Parameter, "grad", watched)
    touches.watch_plain = watch_plain
    patches.on_undo(unseen.clear)
