"""torch's backward pass, for the first few steps: its losses show whether the ranks have different samples."""

from collections.abc import Callable
from typing import Any

import torch

from hvdrl.base.patches import Patches
from hvdrl.sync.sameness import Sameness


def install(patches: Patches, sameness: Sameness) -> None:
    """Tell `sameness` of each loss, until it has had enough."""

    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        sameness.note_loss(tensors)
        original(tensors, *args, **kwargs)

    own = Patches()
    own.wrap(torch.autograd, "backward", torch.compiler.disable(backward))
    patches.on_undo(own.undo)
    sameness.on_enough_losses = own.undo
