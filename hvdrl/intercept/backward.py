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

    patches.wrap(torch.autograd, "backward", torch.compiler.disable(backward))
