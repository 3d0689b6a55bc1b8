"""The `.grad` of a `Parameter`, and that of a plain tensor from its backward pass until its step."""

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
        if unseen and package_of(sys._getframe(1)) not in _PLUMBING:
            reach(param)
        if watchers:
            note(param)
        return read(param)

    def put(param: torch.Tensor, value: Any = None) -> None:
        if watchers:
            note(param)
        write(param, value)

    def watch_plain(wanted: bool) -> None:
        if wanted != (vars(torch.Tensor).get("grad") is watched):
            setattr(torch.Tensor, "grad", watched) if wanted else delattr(torch.Tensor, "grad")

    watched = property(get, put, put, plain.__doc__)
    patches.replace(torch.nn.Parameter, "grad", watched)
    touches.watch_plain = watch_plain
    patches.on_undo(lambda: touches.set_unseen(()))
