"""torch's backward pass: its loss, and when there are new gradients."""

from collections.abc import Callable
from typing import Any

import torch

from hvdrl.base.patches import Patches
from hvdrl.sync.edits import Edits


def install(patches: Patches, edits: Edits, note_loss: Callable[[Any], None]) -> None:
    """Call back with each loss, and tell `edits` of each pass."""

    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint runs a pass of its own inside the script's.
            return original(tensors, *args, **kwargs)
        note_loss(tensors)
        edits.before_backward()
        original(tensors, *args, **kwargs)
        return edits.after_backward()

    def choose(*args: Any, **kwargs: Any) -> None:
        """Turning the compiler off takes longer than all the rest, so that is done only where it is on."""
        (uncompiled if torch.compiler.is_compiling() else backward)(*args, **kwargs)

    uncompiled = torch.compiler.disable(backward)
    patches.wrap(torch.autograd, "backward", choose)
