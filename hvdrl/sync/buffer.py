"""The gradients of one device and dtype, side by side, so that one sum carries them all."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hvdrl.host import cuda
from hvdrl.sync import holders
from hvdrl.sync.finite import DeviceLog

LARGE = 8 << 20
"""Bytes of an optimizer's gradients from which they travel in buckets, during the backward pass."""
BUCKET = 2 << 20
_ALIGNMENT = 8  # Elements. Vectorised GPU kernels want aligned gradients.


class Span(NamedTuple):
    """A stretch of a buffer, and the tensor in which it travels. They are one if that is of the same type."""

    real: Tensor
    wire: Tensor
    compress: bool

    def load(self, ranks: int) -> Tensor:
        """The tensor to sum over the ranks."""
        if self.wire is not self.real:
            # Compressed values are divided before the sum, which could overflow.
            torch.div(self.real, ranks if self.compress else 1, out=self.wire)
        return self.wire

    def store(self, ranks: int, active: int) -> None:
        """Turn that sum into the mean over the active ranks."""
        if self.wire is self.real:
            self.real.div_(active)
        elif self.compress:
            self.real.copy_(self.wire).mul_(ranks / active)
        else:
            self.real.copy_(self.wire.div_(active))

    def part(self, start: int, stop: int) -> "Span":
        real = self.real[start:stop]
        return Span(real, real if self.wire is self.real else self.wire[start:stop], self.compress)


class Bucket(NamedTuple):
    """A span that can travel once the parameters at these positions have their gradients."""

    positions: list[int]
    span: Span


class Buffer:
    """`flat` holds the values, and `views` has a tensor in each parameter's shape."""

    def __init__(self, params: Mapping[int, Tensor], compress: bool, large: bool) -> None:
        """The parameters come by their position in the optimizer."""
        first = next(iter(params.values()))
        sizes = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in params.values()]
        starts = [0, *accumulate(sizes)]
        self.positions = list(params)
        with torch.inference_mode(False), cuda.outside_capture(first.device):
            self.flat = torch.zeros(max(starts[-1], 1), dtype=first.dtype, device=first.device)
            self.views = [
                self.flat.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start).detach()
                for p, start in zip(params.values(), starts, strict=False)
            ]
            real = torch.view_as_real(self.flat).flatten() if self.flat.is_complex() else self.flat
            # MPI has no 16-bit floats, Horovod has no bfloat16, and a sum in either loses digits.
            dtype = torch.float16 if compress else torch.promote_types(real.dtype, torch.float32)
            direct = dtype == real.dtype and not compress
            self.whole = Span(real, real if direct else torch.empty_like(real, dtype=dtype), compress)
            self.buckets = self._cut(starts) if large else []
            self.log = (
                DeviceLog(self.flat, list(params.values()), starts) if cuda.is_queued(self.flat) else None
            )
        self._own_views = holders.views_of(self.flat)
        self._averaged_at = -1

    @property
    def averaged(self) -> bool:
        """Whether nothing has written to the views since `seal`. They share one version counter."""
        return self.flat._version == self._averaged_at

    @property
    def other_views(self) -> int:
        """How many tensors share its memory, apart from its own."""
        return holders.views_of(self.flat) - self._own_views

    def seal(self) -> None:
        self._averaged_at = self.flat._version

    def _cut(self, starts: list[int]) -> list[Bucket]:
        """From the end, where a backward pass begins. A large tensor fills several buckets."""
        most, scale = BUCKET // self.flat.element_size(), 1 + self.flat.is_complex()
        buckets, end = [], len(self.positions)
        for begin in reversed(range(end)):
            if begin == 0 or starts[end] - starts[begin - 1] > most:
                for start in range(starts[begin], starts[end], most):
                    span = self.whole.part(scale * start, scale * min(start + most, starts[end]))
                    buckets.append(Bucket(self.positions[begin:end], span))
                end = begin
        return buckets
