"""Faster forms of d3rlpy's helpers that leave every bit of the result unchanged."""

from collections.abc import Callable

import d3rlpy.torch_utility
import torch
from torch.nn import Module

from hvdrl.plugins.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap_everywhere(d3rlpy.torch_utility, "soft_sync", _soft_sync)


def _soft_sync(original: Callable[..., None], targ_model: Module, model: Module, tau: float) -> None:
    """Three calls in all, where d3rlpy makes three per tensor."""
    pairs = list(zip(targ_model.parameters(), model.parameters(), strict=False))
    if not pairs or any(target is source for target, source in pairs):
        return original(targ_model, model, tau)
    targets = [target.data for target, _ in pairs]
    torch._foreach_mul_(targets, 1 - tau)
    torch._foreach_add_(targets, torch._foreach_mul([source.data for _, source in pairs], tau))
    return None
