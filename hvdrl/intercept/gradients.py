"""The `.grad` of a `Parameter`, from the time when something first has to know who uses it."""

from typing import Any

import torch

from hvdrl.base.patches import Patches
from hvdrl.sync.holders import Touches


def install(patches: Patches, touches: Touches) -> None:
    """Tell `touches` of each use."""
    plain: Any = torch.Tensor.grad
    read, write, watchers = plain.__get__, plain.__set__, touches.watchers
    note = torch.compiler.disable(touches.note)

    def get(param: torch.Tensor) -> Any:
        if watchers:
            note(param)
        return read(param)

    def put(param: torch.Tensor, value: Any = None) -> None:
        if watchers:
            note(param)
        write(param, value)

    def patch() -> None:
        touches.install = lambda: None
        patches.replace(torch.nn.Parameter, "grad", property(get, put, put, plain.__doc__))

    touches.install = patch
