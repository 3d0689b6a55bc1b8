"""Faster forms of d3rlpy's helpers that leave every bit of the result unchanged."""

from collections.abc import Callable
from typing import Any

import d3rlpy.torch_utility
import torch
from d3rlpy.algos.qlearning.torch import CQLImpl, DDPGBaseImpl, DDPGImpl, SACImpl, TD3Impl
from torch.nn import Module

from hvdrl.adapter import Patches, Session

_CRITICS_APART = (CQLImpl, DDPGImpl, SACImpl, TD3Impl)  # A subclass may have a use for those gradients.


def install(patches: Patches) -> None:
    """Replace the target update, and spare the actor's update the critics' gradients."""
    patches.wrap_everywhere(d3rlpy.torch_utility, "soft_sync", _soft_sync)
    if hasattr(DDPGBaseImpl, "compute_actor_grad"):  # Since d3rlpy 2.7.
        patches.wrap(DDPGBaseImpl, "compute_actor_grad", _without_critic_gradients)


def _without_critic_gradients(original: Callable[..., Any], impl: DDPGBaseImpl, batch: Any) -> Any:
    """The actor's loss passes through the critics, whose next update starts by erasing what it leaves there."""
    compiled = isinstance(impl._compute_actor_grad, d3rlpy.torch_utility.CudaGraphWrapper)
    if compiled or type(impl) not in _CRITICS_APART or not Session.current().distributed:
        return original(impl, batch)
    actor = {id(param) for param in _parameters(impl.policy_optim)}
    critics = [p for p in _parameters(impl.q_function_optim) if p.requires_grad and id(p) not in actor]
    for param in critics:
        param.requires_grad = False
    try:
        return original(impl, batch)
    finally:
        for param in critics:
            param.requires_grad = True


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _soft_sync(original: Callable[..., None], targ_model: Module, model: Module, tau: float) -> None:
    """Three calls in all, where d3rlpy makes three per tensor."""
    pairs = list(zip(targ_model.parameters(), model.parameters(), strict=False))
    if not pairs or not Session.current().distributed or any(target is source for target, source in pairs):
        return original(targ_model, model, tau)
    targets = [target.data for target, _ in pairs]
    torch._foreach_mul_(targets, 1 - tau)
    torch._foreach_add_(targets, torch._foreach_mul([source.data for _, source in pairs], tau))
    return None
