"""Settings that hold only while an optimizer steps, so that schedulers and saved files never see them."""

from typing import Any

import torch
from torch.optim import Optimizer

_SMALL = 2_000_000  # Weights. Above this `foreach` saves no time, and its temporaries cost memory.


def gains_from_foreach(optimizer: Optimizer, params: list[torch.Tensor]) -> bool:
    """torch picks `foreach` by itself only on a GPU. For these it gives the same bits on a CPU, sooner."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(type(p) is torch.nn.Parameter and p.is_cpu and p.dtype == torch.float32 for p in params)
        and sum(param.numel() for param in params) <= _SMALL
    )


def _has_plain_settings(group: dict[str, Any]) -> bool:
    return not group["fused"] and all(type(value) is float for value in (group["lr"], *group["betas"]))


def _can_fuse(group: dict[str, Any]) -> bool:
    """The fused kernel takes every tensor for a plain array."""
    return not (group["capturable"] or group["differentiable"]) and all(
        param.is_contiguous() and (param.grad is None or param.grad.is_contiguous())
        for param in group["params"]
    )


class StepTuning:
    """Changes an optimizer's settings before its step, and restores them after it."""

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def apply(self, optimizer: Optimizer, lr_factor: float, foreach: bool, fuse: bool = False) -> None:
        """With `fuse`, torch's fused kernel takes the place of `foreach`. It is faster still, but rounds otherwise."""
        for group in optimizer.param_groups:
            if lr_factor != 1 and group.get("lr") is not None:
                self._set(group, "lr", group["lr"] * lr_factor)
            if foreach and group["foreach"] is None and _has_plain_settings(group):
                self._set(group, "fused" if fuse and _can_fuse(group) else "foreach", True)

    def restore(self) -> None:
        for (_, name), (group, value) in self._before.items():
            group[name] = value
        self._before.clear()

    def _set(self, group: dict[str, Any], name: str, value: Any) -> None:
        # An optimizer that wraps another shares its groups, and both run the hooks.
        if (id(group), name) not in self._before:
            self._before[id(group), name] = group, group[name]
            group[name] = value
