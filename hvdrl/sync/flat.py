"""Moves gradients into flat buffers and back.

A script or a CUDA graph may hold a gradient and write the next one into it, so `.grad` stays the tensor that it is.
One that nothing else holds can be adopted: replaced by a view of the buffer, which saves its memory and the copy back.
"""

import operator
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdrl.base.fingerprint import checksum
from hvdrl.host import cuda
from hvdrl.sync import buffer, holders
from hvdrl.sync.buffer import Buffer
from hvdrl.sync.finite import DeviceLog
from hvdrl.sync.holders import Touches, gradient_of

ABSENT, DENSE, SPARSE = range(3)
Params = Sequence[Tensor | None]
_traits = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad")


class FlatGradients:
    """The buffers of one list of parameters. It keeps no parameter alive, and no gradient."""

    def __init__(self, params: Sequence[Tensor], number: int, compress: bool, touches: Touches) -> None:
        self.number = number
        self.ids = frozenset(map(id, params))
        self.watchable = all(map(holders.is_watchable, params))
        self.fresh = False
        """Whether these gradients have been averaged since they were last used for a step."""
        self.doubted = False
        """Whether they are to be averaged again, though no backward pass has been seen to write to them."""
        self.adopts = True
        """False once a CUDA graph may know their addresses, or the script has kept one past its step."""
        self.large = False
        self.buffers: list[Buffer] = []
        self.logs: list[DeviceLog] = []
        """Of the buffers that are on a GPU."""
        self.views: list[Tensor | None] = [None] * len(params)
        self.kinds = b""
        """Of the gradients, at the latest average."""
        self.layout = ""
        self.compress = compress
        self._touches = touches
        self._refs = [weakref.ref(param) for param in params]
        self._pointers = [-1] * len(params)
        self._copied: dict[int, weakref.ref[Tensor]] = {}  # By position, as are the next two.
        self._adopted: dict[int, weakref.ref[Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._view_traits: list[object] = []
        self._exposed: list[int] | None = None

    def params(self) -> list[Tensor | None]:
        return [ref() for ref in self._refs]

    def seal(self) -> None:
        """Record that the gradients, as they are now, are the same on every rank."""
        self._touches.unwatch(self._expose)
        self.fresh, self.doubted, self._exposed = True, False, None
        for found in self.buffers:
            found.seal()
        if self._copied:
            self._versions = {index: grad._version for index, grad in self._copies().items()}

    def guard(self) -> None:
        """`seal` them before the script goes on. It may write through `.data`, which no version shows."""
        self.seal()
        if self.watchable and not self.are_held(self.params()):
            self._touches.watch(self._expose, self.ids)
        else:
            self._expose()

    def is_averaged(self, params: Params) -> bool:
        """It also finds out whether they are `doubted`."""
        self._touches.unwatch(self._expose)
        if not self.fresh or not self._are_as_sealed(params):
            return False
        if self._exposed is not None:
            self.doubted = self._checksums() != self._exposed
        return True

    def has_news(self) -> bool:
        """Whether there are gradients, other than those of the latest average."""
        params = self.params()
        exist = any(param is not None and gradient_of(param) is not None for param in params)
        return exist and not self._are_as_sealed(params)

    def _are_as_sealed(self, params: Params) -> bool:
        if not self.kinds or not all(found.averaged for found in self.buffers):
            return False
        for index, (param, kind) in enumerate(zip(params, self.kinds, strict=True)):
            grad = None if param is None else gradient_of(param)
            if grad is None:
                if kind:
                    return False
            elif index in self._copied:
                if grad._version != self._versions.get(index) or grad is not self._copied[index]():
                    return False
            elif not kind or grad.is_sparse or grad.data_ptr() != self._pointers[index]:
                return False
        return True

    def are_held(self, params: Params) -> bool:
        """Whether the script can reach one of the gradients without asking its parameter."""
        present = ((i, p) for i, p in enumerate(params) if p is not None and gradient_of(p) is not None)
        return any(self.is_held(index, param) for index, param in present) or self.is_lent(params)

    def is_held(self, index: int, param: Tensor) -> bool:
        """Of one gradient. If that is a view of a buffer, `is_lent` tells the rest."""
        return holders.is_referenced(param) if self.is_in_place(index, param) else holders.is_held(param)

    def is_in_place(self, index: int, param: Tensor) -> bool:
        grad = gradient_of(param)
        return grad is not None and not grad.is_sparse and grad.data_ptr() == self._pointers[index]

    def is_lent(self, params: Params) -> bool:
        """Whether anything but the parameters' present gradients is a view of the buffers."""
        adopted = [
            (params[index], alias) for index, ref in self._adopted.items() if (alias := ref()) is not None
        ]
        if any(param is None or gradient_of(param) is not alias for param, alias in adopted):
            return True
        return bool(self._adopted) and sum(found.other_views for found in self.buffers) > len(adopted)

    def gather(self, params: Params) -> bytes:
        """Put the gradients into the buffers, with zeros for missing ones. Returns each one's kind."""
        before, self._copied = self._copied, {}
        if self._gather_new(params, before) or self._are_in_place(params):
            return bytes([DENSE]) * len(params)
        lent = self.is_lent(params)
        if lent or not self.fit(params, range(len(params))):
            self.adopts = self.adopts and not lent  # Each view that it keeps would keep a whole buffer alive.
            self.lay_out(params)
        self._copy_in(params, range(len(params)))
        kinds = self._note_copies(params)
        # Small ones are cheaper to copy back than to replace at each step. Any small one of a GPU may be a graph's.
        lasting = [index for index, ref in self._copied.items() if before.get(index) is ref]
        self._adopt(params, list(self._copied) if self.large else () if self.logs else lasting)
        return kinds

    def fit(self, params: Params, positions: Iterable[int]) -> bool:
        """Whether the buffers have room for the gradients of these, as they are now."""
        for index in positions:
            param, view = params[index], self.views[index]
            if param is None:
                continue
            if _needs_room(param) if view is None else _form(view) != _form(param):
                return False
        return True

    def copy_out(self, params: Params, positions: Sequence[int]) -> None:
        """Put these into the buffers, and leave each parameter with a gradient of its own."""
        self.fresh = False
        self._copy_in(params, positions)
        for index in positions:
            if (param := params[index]) is not None and self.is_in_place(index, param):
                holders.set_gradient(param, gradient_of(param).clone())

    def take_over(self, params: Params) -> bytes:
        """In place of `gather`, when `copy_out` has put them all into the buffers."""
        kinds = self._note_copies(params)
        self._adopt(params, list(self._copied))
        return kinds

    def scatter(self) -> None:
        """Copy the buffers back into the gradients that have not been adopted."""
        if self._copied:
            copies = self._copies()
            _copy(list(copies.values()), [self.views[index] for index in copies])

    def hand_out(self, params: Params, kinds: bytes) -> None:
        """Give each parameter the kind of gradient that it had on any rank."""
        for index, (param, view, kind) in enumerate(zip(params, self.views, kinds, strict=True)):
            if param is None or view is None:
                continue
            if kind == SPARSE:
                param.grad = view.to_sparse(1)
            elif kind == DENSE and param.grad is None:
                param.grad = view.clone()
                self._copied[index] = weakref.ref(_writable_gradient(param))

    def lay_out(self, params: Params) -> None:
        """Make new buffers. Frozen parameters get no room until they are first trained."""
        groups: dict[tuple[str, torch.dtype, torch.device], dict[int, Tensor]] = defaultdict(dict)
        for index, param in enumerate(params):
            if param is not None and (self.views[index] is not None or _needs_room(param)):
                groups[param.device.type, param.dtype, param.device][index] = param
        size = sum(p.numel() * p.element_size() for group in groups.values() for p in group.values())
        self.fresh, self.large = False, size >= buffer.LARGE
        self.buffers = [Buffer(group, self.compress, self.large) for group in groups.values()]
        self.logs = [found.log for found in self.buffers if found.log]
        self._adopted.clear()
        for found in self.buffers:
            for index, view in zip(found.positions, found.views, strict=True):
                self.views[index], self._pointers[index] = view, view.data_ptr()
        self._view_traits = [None if view is None else _traits(view) for view in self.views]
        shapes = [(key[:2], [(i, p.shape) for i, p in group.items()]) for key, group in groups.items()]
        self.layout = f"{zlib.crc32(repr(shapes).encode()):08x}"

    def _expose(self) -> None:
        """The script has them in hand. Reading a GPU's would stall the step, so those are averaged again."""
        if self.logs:
            self.doubted = True
        else:
            self._exposed = self._checksums()

    def _checksums(self) -> list[int]:
        grads = (gradient_of(param) for param in self.params() if param is not None)
        return [checksum(grad) for grad in grads if grad is not None]

    def _copy_in(self, params: Params, positions: Iterable[int]) -> None:
        missing, targets, sources = [], [], []
        for index in positions:
            param, view = params[index], self.views[index]
            if param is None or view is None:
                continue
            if (grad := gradient_of(param)) is None:
                missing.append(view)
            elif not self.is_in_place(index, param):
                targets.append(view)
                sources.append(grad.to_dense() if grad.is_sparse else grad)
        if missing:
            torch._foreach_zero_(missing)
        _copy(targets, sources)

    def _note_copies(self, params: Params) -> bytes:
        kinds, self._copied = bytearray(len(params)), {}
        for index, param in enumerate(params):
            if param is not None and (grad := gradient_of(param)) is not None:
                kinds[index] = SPARSE if grad.is_sparse else DENSE
                if kinds[index] == DENSE and grad.data_ptr() != self._pointers[index]:
                    self._copied[index] = weakref.ref(_writable_gradient(param))
        return bytes(kinds)

    def _adopt(self, params: Sequence[Any], positions: Iterable[int]) -> None:
        for index in positions if self.adopts else ():
            view = self.views[index]
            if view is not None and not cuda.is_capturing(view.device) and not holders.is_held(params[index]):
                # Not the view itself, whose `.data` a module's `.to()` would replace.
                alias = params[index].grad = view.detach()
                self._adopted[index] = weakref.ref(alias)
                del self._copied[index]

    def _copies(self) -> dict[int, Tensor]:
        return {index: grad for index, ref in self._copied.items() if (grad := ref()) is not None}

    def _gather_new(self, params: Sequence[Any], before: dict[int, weakref.ref[Tensor]]) -> bool:
        """The usual case for a small model after `zero_grad()`, done without a Python loop."""
        if self.large or self._adopted or any(param is None for param in params):
            return False
        grads = list(map(gradient_of, params))
        try:
            if list(map(_traits, grads)) != self._view_traits or any(map(Tensor.is_inference, grads)):
                return False
        except AttributeError:  # One is missing.
            return False
        refs = list(map(weakref.ref, grads))
        if any(map(operator.is_, refs, before.values())) or not all(map(Tensor.is_contiguous, grads)):
            return False
        torch._foreach_copy_(self.views, grads)  # type: ignore[arg-type]
        self._copied = dict(enumerate(refs))
        return True

    def _are_in_place(self, params: Sequence[Any]) -> bool:
        """The usual case after `zero_grad(set_to_none=False)`, tested without a Python loop."""
        try:
            return list(map(Tensor.data_ptr, map(gradient_of, params))) == self._pointers
        except (TypeError, RuntimeError):  # No parameter, no gradient, or a sparse one.
            return False


def _needs_room(param: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(param) and (param.requires_grad or gradient_of(param) is not None)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _copy(targets: list[Tensor], sources: list[Any]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def _writable_gradient(param: Any) -> Tensor:
    """One that is expanded, or from inference mode, cannot take the mean. Nor can the script write to it."""
    grad = gradient_of(param)
    if grad.is_inference() or (not grad.is_contiguous() and 0 in grad.stride()):
        with torch.inference_mode(False):
            grad = param.grad = grad.clone()
    return grad
