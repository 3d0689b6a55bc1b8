"""Moves gradients into flat buffers and back.

A script or a CUDA graph may hold a gradient and write the next one into it, so `.grad` stays the tensor that
it is. The exception is a CPU gradient that lasts from step to step and that nothing else holds: it is replaced
by a view of the buffer, which saves its memory and both copies.
"""

import operator
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvdrl.base.source import mentions
from hvdrl.host import cuda
from hvdrl.sync.buffer import Buffer
from hvdrl.sync.finite import DeviceLog

ABSENT, DENSE, SPARSE = range(3)
_GRAD = operator.attrgetter("grad")


class FlatGradients:
    """The buffers of one list of parameters. It keeps no parameter alive, and no gradient."""

    def __init__(self, params: Sequence[Tensor], number: int, compress: bool) -> None:
        self.number = number
        self.fresh = False
        """Whether these gradients have been averaged since they were last used for a step."""
        self.doubted = False
        """Whether they are to be averaged again, though no backward pass has been seen to write to them."""
        self.buffers: list[Buffer] = []
        self.logs: list[DeviceLog] = []
        """Of the buffers that are on a GPU."""
        self.views: list[Tensor | None] = [None] * len(params)
        self.kinds = b""
        """Of the gradients, at the latest average."""
        self.layout = ""
        self.compress = compress
        self._refs = [weakref.ref(param) for param in params]
        self._pointers = [-1] * len(params)
        self._copied: dict[int, weakref.ref[Tensor]] = {}  # By position, as are the next two.
        self._adopted: dict[int, weakref.ref[Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._guarded: list[int] | None = None
        self._uses_data: bool | None = None

    def params(self) -> list[Tensor | None]:
        return [ref() for ref in self._refs]

    def seal(self) -> None:
        """Record that the gradients, as they are now, are the same on every rank."""
        self.fresh, self.doubted, self._guarded = True, False, None
        for buffer in self.buffers:
            buffer.seal()
        if self._copied:
            self._versions = {index: grad._version for index, grad in self._copies().items()}

    def guard(self) -> None:
        """`seal` them before the script gets to see them. It may write through `.data`, which no version shows.

        Reading a GPU's would stall the step. So those are averaged again if the running code mentions `grad.data`.
        """
        if self.logs:
            self._uses_data = mentions(r"grad\.data\b") if self._uses_data is None else self._uses_data
            self.seal()
            self.doubted = self._uses_data
        else:
            digest = self._digest()
            self.seal()
            self._guarded = digest

    def is_averaged(self, params: Sequence[Tensor | None]) -> bool:
        """It also finds out whether they are `doubted`."""
        if not self.fresh or not all(buffer.averaged for buffer in self.buffers):
            return False
        for index, (param, kind) in enumerate(zip(params, self.kinds, strict=True)):
            grad = None if param is None else param.grad
            if grad is None:
                if kind:
                    return False
            elif index in self._copied:
                if grad is not self._copied[index]() or grad._version != self._versions.get(index):
                    return False
            elif not kind or grad.is_sparse or grad.data_ptr() != self._pointers[index]:
                return False
        if (before := self._guarded) is not None:
            changed = self._digest() != before
            self.seal()
            self._guarded, self.doubted = before, changed
        return True

    def _digest(self) -> list[int]:
        copies = self._copies()
        _copy([self.views[index] for index in copies], list(copies.values()))  # type: ignore[misc]
        # Whole numbers, so that no change is lost to rounding.
        return [
            int(buffer.flat.view(torch.int16 if buffer.flat.element_size() < 4 else torch.int32).sum())
            for buffer in self.buffers
        ]

    def gather(self, params: Sequence[Tensor | None]) -> bytes:
        """Put the gradients into the buffers, with zeros for missing ones. Returns each one's kind."""
        before, self._copied = self._copied, {}
        if self._are_in_place(params):
            return bytes([DENSE]) * len(params)
        kinds = bytearray(len(params))
        missing, targets, sources, lasting = [], [], [], []
        for index, (param, view, pointer) in enumerate(zip(params, self.views, self._pointers, strict=True)):
            if param is None:
                continue
            grad = param.grad
            if grad is not None:
                kinds[index] = SPARSE if grad.is_sparse else DENSE
                if kinds[index] == DENSE and grad.data_ptr() == pointer:
                    continue
            elif view is None and not _trainable(param):
                continue
            if view is None or _form(view) != _form(param) or (self._adopted and self._is_kept(index, grad)):
                self._lay_out(params)
                return self.gather(params)
            if grad is None:
                missing.append(view)
                continue
            targets.append(view)
            sources.append(grad.to_dense() if grad.is_sparse else grad)
            if kinds[index] == DENSE:
                ref = self._copied[index] = weakref.ref(_writable_gradient(param))
                if before.get(index) is ref and not cuda.is_queued(view):
                    lasting.append((index, param, view))
        if missing:
            torch._foreach_zero_(missing)
        _copy(targets, sources)
        sources, grad = [], None  # They would count as holders.
        for index, param, view in lasting:
            if _is_unheld(param):
                # Not the view itself, whose `.data` a module's `.to()` would replace.
                alias = param.grad = view.detach()
                self._adopted[index] = weakref.ref(alias)
                del self._copied[index]
        return bytes(kinds)

    def scatter(self) -> None:
        """Copy the buffers back into the gradients that `gather` copied."""
        if self._copied:
            copies = self._copies()
            _copy(list(copies.values()), [self.views[index] for index in copies])

    def hand_out(self, params: Sequence[Tensor | None], kinds: bytes) -> None:
        """Give each parameter the kind of gradient that it had on any rank."""
        for index, (param, view, kind) in enumerate(zip(params, self.views, kinds, strict=True)):
            if param is None or view is None:
                continue
            if kind == SPARSE:
                param.grad = view.to_sparse(1)
            elif kind == DENSE and param.grad is None:
                param.grad = view.clone()
                self._copied[index] = weakref.ref(_writable_gradient(param))

    def _copies(self) -> dict[int, Tensor]:
        return {index: grad for index, ref in self._copied.items() if (grad := ref()) is not None}

    def _is_kept(self, index: int, grad: Tensor | None) -> bool:
        """Whether the script has kept a view that was once the gradient, which must then keep its values."""
        ref = self._adopted.pop(index, None)
        alias = ref() if ref else None
        return alias is not None and alias is not grad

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
        self.logs = [buffer.log for buffer in self.buffers if buffer.log]
        self._adopted.clear()
        for group, buffer in zip(groups.values(), self.buffers, strict=True):
            for index, view in zip(group, buffer.views, strict=True):
                self.views[index], self._pointers[index] = view, view.data_ptr()
        shapes = [(key[:2], [(i, p.shape) for i, p in group.items()]) for key, group in groups.items()]
        self.layout = f"{zlib.crc32(repr(shapes).encode()):08x}"


def _trainable(param: Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _copy(targets: list[Tensor], sources: list[Any]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def _writable_gradient(param: Any) -> Tensor:
    """One that is expanded, or from inference mode, cannot take the mean. Nor can the script write to it."""
    grad = param.grad
    if grad.is_inference() or (not grad.is_contiguous() and 0 in grad.stride()):
        with torch.inference_mode(False):
            grad = param.grad = grad.clone()
    return grad


def _holders(param: Any) -> tuple[int, int, int]:
    """References to its gradient: from Python, from C++, and through other views of the same memory."""
    grad = param.grad
    return (
        sys.getrefcount(grad),
        grad._use_count(),
        torch._C._storage_Use_Count(grad.untyped_storage()._cdata),
    )


def _is_unheld(param: Any) -> bool:
    if _holders(param) != _UNHELD or param.grad.requires_grad:
        return False
    storage = param.grad.untyped_storage()
    return storage.resizable() and not storage.is_shared()  # Or else NumPy or another process knows it.


def _count_unheld() -> tuple[int, int, int]:
    with torch.inference_mode(False):
        param = torch.zeros(1, device="cpu")
        param.grad = torch.zeros(1, device="cpu")
    return _holders(param)


_UNHELD = _count_unheld()
