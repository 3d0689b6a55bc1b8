"""One flat buffer per device and dtype, of which the parameters' gradients are views."""

import operator
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ABSENT, DENSE, SPARSE = range(3)
_GRAD = operator.attrgetter("grad")
_ALIGNMENT = 8  # Elements. Vectorised GPU kernels want aligned gradients.


class Buffer:
    """The gradients of one device and dtype."""

    def __init__(self, params: Sequence[Tensor], compress: bool) -> None:
        sizes = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in params]
        with torch.inference_mode(False):
            self.flat = torch.zeros(max(sum(sizes), 1), dtype=params[0].dtype, device=params[0].device)
            self.views = []
            offset = 0
            for param, size in zip(params, sizes, strict=True):
                strides = torch.empty_like(param, device="meta").stride()
                # `detach` keeps the shared version counter, and lets `grad.detach_()` work.
                self.views.append(self.flat.as_strided(param.shape, strides, offset).detach())
                offset += size
            self._real = torch.view_as_real(self.flat).flatten() if self.flat.is_complex() else self.flat
            # MPI has no 16-bit floats, Horovod has no bfloat16, and a sum in either loses digits.
            dtype = torch.float16 if compress else torch.promote_types(self._real.dtype, torch.float32)
            direct = dtype == self._real.dtype and not compress
            self._wire = self._real if direct else torch.empty_like(self._real, dtype=dtype)
        self._compress = compress
        self._averaged_at = -1

    @property
    def averaged(self) -> bool:
        """Whether nothing has written to the gradients since `seal`. A backward pass counts as a write."""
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


class FlatGradients:
    """The buffers of one list of parameters. It keeps no parameter alive."""

    def __init__(self, params: Sequence[Tensor], number: int, compress: bool) -> None:
        self.number = number
        self.fresh = False
        """Whether these gradients have been averaged since they were last used for a step."""
        self.buffers: list[Buffer] = []
        self.views: list[Tensor | None] = [None] * len(params)
        self.kinds = b""
        """Of the gradients, at the latest average."""
        self.layout = ""
        self._refs = [weakref.ref(param) for param in params]
        self._pointers = [-1] * len(params)
        self.compress = compress

    def params(self) -> list[Tensor | None]:
        return [ref() for ref in self._refs]

    def seal(self) -> None:
        """Record that the gradients, as they are now, are the same on every rank."""
        self.fresh = True
        for buffer in self.buffers:
            buffer.seal()

    def is_averaged(self, params: Sequence[Tensor | None]) -> bool:
        if not self.fresh or not all(buffer.averaged for buffer in self.buffers):
            return False
        for param, view, kind in zip(params, self.views, self.kinds, strict=True):
            grad = None if param is None else param.grad
            if grad is None or view is None:
                if kind or grad is not None:
                    return False
            elif grad.is_sparse or grad.data_ptr() != view.data_ptr():
                return False
        return True

    def gather(self, params: Sequence[Tensor | None]) -> bytes:
        """Move the gradients into the buffers, with zeros for missing ones. Returns each one's kind."""
        if self._are_in_place(params):
            return bytes([DENSE]) * len(params)
        kinds = bytearray(len(params))
        moved: list[tuple[Tensor, Tensor, Tensor]] = []
        missing = []
        for index, (param, view, pointer) in enumerate(zip(params, self.views, self._pointers, strict=True)):
            if param is None:
                continue
            grad = param.grad
            if grad is not None:
                kinds[index] = SPARSE if grad.is_sparse else DENSE
                if kinds[index] == DENSE and view is not None and grad.data_ptr() == pointer:
                    continue
            elif view is None and not _trainable(param):
                continue
            if view is None or (view.shape, view.dtype, view.device) != (
                param.shape,
                param.dtype,
                param.device,
            ):
                self._lay_out(params)
                return self.gather(params)
            if grad is None:
                missing.append(view)
            else:
                moved.append((param, view, grad.to_dense() if grad.is_sparse else grad))
        if missing:
            torch._foreach_zero_(missing)
        if moved:
            with torch.no_grad():
                torch._foreach_copy_([view for _, view, _ in moved], [grad for _, _, grad in moved])
            for param, view, _ in moved:
                param.grad = view
        return bytes(kinds)

    def hand_out(self, params: Sequence[Tensor | None], kinds: bytes) -> None:
        """Give each parameter the kind of gradient that it had on any rank."""
        for param, view, kind in zip(params, self.views, kinds, strict=True):
            if param is not None and view is not None and kind != ABSENT:
                param.grad = view.to_sparse(1) if kind == SPARSE else view

    def _are_in_place(self, params: Sequence[Any]) -> bool:
        """The usual case after `zero_grad(set_to_none=False)`, tested without a Python loop."""
        try:
            return list(map(Tensor.data_ptr, map(_GRAD, params))) == self._pointers
        except (AttributeError, TypeError, RuntimeError):  # No parameter, no gradient, or a sparse one.
            return False

    def _lay_out(self, params: Sequence[Tensor | None]) -> None:
        """Frozen parameters get no room until they are first trained."""
        groups: dict[tuple[str, torch.dtype, torch.device], dict[int, Tensor]] = defaultdict(dict)
        for index, param in enumerate(params):
            if param is not None and (
                _trainable(param) or param.grad is not None or self.views[index] is not None
            ):
                groups[param.device.type, param.dtype, param.device][index] = param
        self.buffers = [Buffer(list(group.values()), self.compress) for group in groups.values()]
        for group, buffer in zip(groups.values(), self.buffers, strict=True):
            for index, view in zip(group, buffer.views, strict=True):
                self.views[index], self._pointers[index] = view, view.data_ptr()
        shapes = [(key[:2], [(i, p.shape) for i, p in group.items()]) for key, group in groups.items()]
        self.layout = f"{zlib.crc32(repr(shapes).encode()):08x}"


def _trainable(param: Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)
