"""The gradients of one device and dtype, side by side, so that one sum carries them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdrl.host import cuda
from hvdrl.sync.finite import DeviceLog

_ALIGNMENT = 8  # Elements. Vectorised GPU kernels want aligned gradients.


class Buffer:
    """`flat` holds the values, and `views` has a tensor in each parameter's shape."""

    def __init__(self, params: Sequence[Tensor], compress: bool) -> None:
        sizes = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in params]
        with torch.inference_mode(False), cuda.outside_capture(params[0].device):
            self.flat = torch.zeros(max(sum(sizes), 1), dtype=params[0].dtype, device=params[0].device)
            self.views = []
            offset = 0
            for param, size in zip(params, sizes, strict=True):
                strides = torch.empty_like(param, device="meta").stride()
                self.views.append(self.flat.as_strided(param.shape, strides, offset).detach())
                offset += size
            self._real = torch.view_as_real(self.flat).flatten() if self.flat.is_complex() else self.flat
            # MPI has no 16-bit floats, Horovod has no bfloat16, and a sum in either loses digits.
            dtype = torch.float16 if compress else torch.promote_types(self._real.dtype, torch.float32)
            direct = dtype == self._real.dtype and not compress
            self._wire = self._real if direct else torch.empty_like(self._real, dtype=dtype)
            self.log = DeviceLog(self.flat, params, sizes) if cuda.is_queued(self.flat) else None
        self._compress = compress
        self._averaged_at = -1

    @property
    def averaged(self) -> bool:
        """Whether nothing has written to the views since `seal`. They share one version counter."""
        return self.flat._version == self._averaged_at

    def seal(self) -> None:
        self._averaged_at = self.flat._version

    def load(self, ranks: int) -> Tensor:
        """The tensor to sum over the ranks."""
        if self._wire is not self._real:
            # Compressed values are divided before the sum, which could overflow.
            torch.div(self._real, ranks if self._compress else 1, out=self._wire)
        return self._wire

    def store(self, ranks: int, active: int) -> None:
        """Turn that sum into the mean over the active ranks."""
        if self._wire is self._real:
            self._real.div_(active)
        elif self._compress:
            self._real.copy_(self._wire).mul_(ranks / active)
        else:
            self._real.copy_(self._wire.div_(active))
