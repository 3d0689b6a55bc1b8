"""Statistics of a batch of which each rank has a part. Gradients pass through them as they do in one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import Lockstep

_WHAT = "take a statistic of the whole batch"


class _Total(torch.autograd.Function):
    """The sum over the ranks. Each rank's loss depends on it, and its gradient will count by its weight."""

    @staticmethod
    def forward(context: Any, own: Tensor, lockstep: Lockstep, weight: float) -> Tensor:
        context.lockstep, context.weight = lockstep, weight
        total = own * (weight > 0)
        lockstep.sum(_WHAT, lambda: [total], True)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = (gradients[0] * context.weight).contiguous()
        context.lockstep.sum(f"{_WHAT}, backward", lambda: [total], True)
        return total * (context.weight and 1 / context.weight), None, None


class Batches:
    """Each method that takes a tensor is a collective."""

    def __init__(self, lockstep: Lockstep, state: JobState) -> None:
        self.joins = False
        """Whether each mean and deviation over a batch is to be the whole batch's."""
        self.updating = False
        """Whether all ranks are in a library's update, where even a pass without gradients is of the divided batch."""
        self.of_the_script = False
        """Whether the script divides its batches itself."""
        self._lockstep, self._state = lockstep, state

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Set one of those two."""
        before = getattr(self, name)
        setattr(self, name, True)
        try:
            yield
        finally:
            setattr(self, name, before)

    @property
    def normalises(self) -> bool:
        """Whether a batch norm that runs now has a part of the divided batch."""
        state = self._state
        is_divided = bool(state.rows) or self.of_the_script
        return is_divided and state.distributed and (self.updating or torch.is_grad_enabled())

    def moments(self, x: Tensor, dims: Sequence[int], spread: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """The count, the mean and the plain variance along these dimensions, in float64."""
        x = x if x.dtype in (torch.float32, torch.float64) else x.float()
        count = x.shape[dims[0]] if len(dims) == 1 else int(torch.Size(x.shape[dim] for dim in dims).numel())
        mean = torch.sum(x, list(dims)) / max(count, 1)
        parts = [torch.full_like(mean, count, dtype=torch.float64), mean.double() * count]
        if spread:
            centred = x - mean.reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])
            parts.append(torch.sum(centred * centred, list(dims)).double() + mean.double() ** 2 * count)
        weight = 1.0 if self._state.weight is None else self._state.weight
        total, *sums = _Total.apply(torch.stack(parts), self._lockstep, weight)
        total = total.detach()
        whole = sums[0] / total
        return total, whole, (sums[1] / total - whole**2).clamp_min(0) if spread else whole

    def statistic(self, name: str, x: Tensor, along_rows: bool = False) -> Tensor:
        """The "mean", "var" or "std" of all of `x`, or of each of its columns."""
        count, mean, var = self.moments(x if along_rows else x.reshape(-1), [0], name != "mean")
        found = mean if name == "mean" else var * count / (count - 1)
        return (found.sqrt() if name == "std" else found).to(
            x.dtype if x.is_floating_point() else torch.float32
        )

    def batch_norm(
        self,
        x: Tensor,
        running: tuple[Tensor | None, Tensor | None],
        affine: tuple[Tensor | None, Tensor | None],
        momentum: float,
        eps: float,
    ) -> Tensor:
        count, mean, var = self.moments(x, [0, *range(2, x.ndim)])
        with torch.no_grad():
            for kept, new in zip(running, (mean, var * count / (count - 1)), strict=True):
                if kept is not None:
                    kept.lerp_(new.to(kept.dtype), momentum)
        scale = torch.rsqrt(var + eps) * (1 if affine[0] is None else affine[0])
        shift = (0 if affine[1] is None else affine[1]) - mean * scale
        shape = (1, -1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.to(x.dtype).reshape(shape), x, scale.to(x.dtype).reshape(shape))

    def divisor(self, total: Tensor, count: Tensor) -> Tensor:
        """What to divide by, where a loss is a sum over this rank's rows, divided by a count of its own.

        The mean of the ranks' losses is then the whole sum over the whole count. A rank may come here alone.
        """
        state, sizes = self._state, getattr(total.grad_fn, "_saved_self_sym_sizes", ())
        if type(total.grad_fn).__name__ != "SumBackward0" or tuple(sizes[:1]) != (state.rows,):
            return count
        if not state.distributed or not self._lockstep.all_offer(_WHAT):
            return count
        own = count.detach().double().reshape(1) * (state.weight != 0)
        ranks = self._lockstep.gather(_WHAT, own.item()).values()
        if len(set(ranks)) == 1 and state.weight is None:
            return count
        return torch.full_like(total, sum(ranks) * (state.weight or 1) / len(ranks)).detach()
