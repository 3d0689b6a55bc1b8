"""What TorchRL adapts to its batches without an optimizer: value and observation norms, and a KL penalty."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hvdrl.adapter import Patches, Session

_STATE = {"VecNorm": ("_td",), "VecNormV2": ("_loc", "_var", "_count")}


def install_value_norms(patches: Patches, module: ModuleType) -> None:
    """Have each value norm learn from the targets of all ranks."""
    for kind in (module.PopArtValueNorm, module.RunningValueNorm, module.PercentileValueNorm):
        patches.wrap(kind, "update", _update_from_all)


def install_kl_penalty(patches: Patches, module: ModuleType) -> None:
    """Have PPO's KL penalty follow the mean KL of all ranks."""
    patches.wrap(module.KLPENPPOLoss, "forward", _adapt_to_mean_kl)


def joined(what: str, rows: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks."""
    return torch.cat(
        list(Session.current().group.gather(what, rows.detach().to("cpu", copy=True)).values())
    ).to(rows.device)


def _update_from_all(original: Callable[..., None], norm: Any, value_target: torch.Tensor) -> None:
    if Session.current().distributed:
        norm._check_trailing_shape(value_target)
        value_target = joined("update a value norm", value_target.reshape(-1, *norm.shape))
    original(norm, value_target)


def _adapt_to_mean_kl(original: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The loss has moved `beta` by this rank's KL. The move is made again, by that of all."""
    if not Session.current().distributed:
        return original(loss, *args, **kwargs)
    before = loss.beta.clone()
    result = original(loss, *args, **kwargs)
    if hasattr(result, "get"):
        kl = joined("adapt the KL penalty", result.get("kl").mean().reshape(1)).mean()
        factor = loss.increment if kl > loss.dtarg * 1.5 else loss.decrement if kl < loss.dtarg / 1.5 else 1
        loss.beta.data.copy_(before * factor)
    return result


class VecNorms:
    """Their state is linear in the samples, so the mean over ranks that step alike is that of all samples."""

    def __init__(self) -> None:
        self._transforms: list[Any] = []

    def watch(self, env: Any) -> None:
        for module in env.modules() if isinstance(env, torch.nn.Module) else ():
            if type(module).__name__ in _STATE and not any(module is known for known in self._transforms):
                self._transforms.append(module)

    def merge(self) -> None:
        tensors = {
            (index, name, key): tensor
            for index, transform in enumerate(self._transforms)
            for name in _STATE[type(transform).__name__]
            if (state := getattr(transform, name, None)) is not None
            for key, tensor in state.items(include_nested=True, leaves_only=True)
        }
        ranks = Session.current().group.gather(
            "merge VecNorm", {k: t.to("cpu", copy=True) for k, t in tensors.items()}
        )
        for key, tensor in tensors.items() if len(ranks) > 1 else ():
            if all(key in found for found in ranks.values()):
                tensor.copy_(torch.stack([found[key].double() for found in ranks.values()]).mean(0))
