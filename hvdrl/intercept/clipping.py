"""torch's clipping functions, and its loss scaler's check for overflows."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from hvdrl.base.messages import log
from hvdrl.base.patches import Patches, Wrapper
from hvdrl.errors import SetupError
from hvdrl.sync.clipping import Clipping

Tensors = Tensor | Iterable[Tensor]


def install(patches: Patches, clipping: Clipping) -> None:
    """Have them act on the mean of the ranks' gradients."""

    def clip(original: Callable[..., Any], parameters: Tensors, *args: Any, **kwargs: Any) -> Any:
        with clipping.clip(_listed(parameters)) as params:
            # An empty generator draws a warning from torch, which a list would hide.
            return original(params or parameters, *args, **kwargs)

    def total_norm(original: Callable[..., Any], tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        return original(clipping.for_norm(_listed(tensors)), *args, **kwargs)

    def unscale(original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *a: Any, **k: Any) -> Any:
        with clipping.unscale(optimizer):
            return original(scaler, optimizer, *a, **k)

    uncompiled = torch.compiler.disable
    _intercept(patches, "clip_grad_norm_", uncompiled(clip))
    _intercept(patches, "clip_grad_value_", uncompiled(clip))
    _intercept(patches, "_get_total_norm", uncompiled(total_norm))
    patches.wrap(torch.amp.GradScaler, "_unscale_grads_", uncompiled(unscale))


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _intercept(patches: Patches, name: str, wrapper: Wrapper) -> None:
    """Replace the function inside torch's no-grad decorator, which reaches every reference to it."""
    outer = getattr(clip_grad, name, None)
    inner = getattr(outer, "__wrapped__", None)
    cells = [cell for cell in getattr(outer, "__closure__", None) or () if callable(cell.cell_contents)]
    if inner is None or len(cells) != 1:
        raise SetupError(
            f"hvdrl cannot intercept torch.nn.utils.clip_grad.{name} in torch {torch.__version__}, so it would "
            "clip each rank's own gradients. Install a torch version that hvdrl supports, or a newer hvdrl."
        )
    log.debug("patch: the inside of torch.nn.utils.clip_grad.%s", name)
    (cell,) = cells
    before = cell.cell_contents
    cell.cell_contents = patches.wrapped(before, wrapper)
    patches.on_undo(lambda: setattr(cell, "cell_contents", before))
