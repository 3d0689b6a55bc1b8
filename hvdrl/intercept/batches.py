"""The torch calls that look across a batch. They are patched once a job has divided one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvdrl.base.patches import Patches
from hvdrl.sync.batches import Batches


def install(patches: Patches, batches: Batches) -> None:
    """Batch norm, a loss that is divided by a count, and the means and deviations that an adapter asks for."""

    def batch_norm(
        original: Callable[..., Tensor],
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training and batches.normalises:
            return whole_norm(input, (running_mean, running_var), (weight, bias), momentum, eps)
        return original(input, running_mean, running_var, weight, bias, training, momentum, eps)

    def divide(original: Callable[..., Tensor], total: Tensor, by: Any) -> Tensor:
        is_count = type(by) is Tensor and not by.ndim and not by.requires_grad
        if is_count and not total.ndim and total.requires_grad and not torch.compiler.is_compiling():
            by = batches.divisor(total, by)
        return original(total, by)

    def statistic(name: str, original: Callable[..., Tensor], x: Tensor, /, *a: Any, **k: Any) -> Tensor:
        if batches.joins and (given := (*a, *k.values())) in ((), (0,)) and k.keys() <= {"dim"}:
            return batches.statistic(name, x, along_rows=bool(given))
        return original(x, *a, **k)

    whole_norm = torch.compiler.disable(batches.batch_norm)
    patches.wrap(torch.nn.functional, "batch_norm", batch_norm)
    patches.wrap(Tensor, "__truediv__", divide)
    for name in ("mean", "std", "var"):
        patches.wrap(Tensor, name, partial(statistic, name))
