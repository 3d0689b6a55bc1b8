"""The places where torch uses gradients before the step: clipping and the loss scaler's check."""

import gc
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from hvdrl.errors import SetupError, UnsupportedError
from hvdrl.plugins.patches import Patches, Wrapper
from hvdrl.sync.copies import parameters
from hvdrl.sync.flat import FlatGradients

if TYPE_CHECKING:
    from hvdrl.sync.engine import Engine


class GradientHooks:
    def __init__(self, engine: "Engine", patches: Patches) -> None:
        self._engine = engine
        self._clipping = False
        self._searched: set[tuple[int, ...]] = set()
        uncompiled = torch.compiler.disable
        _intercept(patches, "clip_grad_norm_", uncompiled(self._clip))
        _intercept(patches, "clip_grad_value_", uncompiled(self._clip))
        _intercept(patches, "_get_total_norm", uncompiled(self._total_norm))
        patches.wrap(torch.amp.GradScaler, "_unscale_grads_", uncompiled(self._unscale))
        patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _refuse_ddp)

    def _clip(
        self, original: Callable[..., Any], parameters: Tensor | Iterable[Tensor], *a: Any, **k: Any
    ) -> Any:
        params, averaged = self._average(_listed(parameters), "clip")
        self._clipping = True
        try:
            # An empty generator draws a warning from torch, which a list would hide.
            result = original(params or parameters, *a, **k)
        finally:
            self._clipping = False
        for gradients in averaged:
            gradients.seal()
        return result

    def _total_norm(
        self, original: Callable[..., Any], tensors: Tensor | Iterable[Tensor], *a: Any, **k: Any
    ) -> Any:
        """`get_total_norm` is given gradients, so their parameters have to be looked up."""
        if self._clipping:
            return original(tensors, *a, **k)
        given = _listed(tensors)
        owners = {
            id(p.grad): p for o in self._engine.optimizers() for p in parameters(o) if p.grad is not None
        }
        params = [owners[id(tensor)] for tensor in given if id(tensor) in owners]
        params, _ = self._average(params, "take the norm of")
        rest = [tensor for tensor in given if id(tensor) not in owners]
        return original([param.grad for param in params] + rest, *a, **k)

    def _unscale(
        self, original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *a: Any, **k: Any
    ) -> Any:
        """Averaging first makes an overflow on one rank skip the step, and lower the scale, on all."""
        tracked = self._engine.track(optimizer)
        if tracked is None:
            return original(scaler, optimizer, *a, **k)
        self._engine.reducer.average(tracked.gradients, f"unscale {tracked.label}", scaled=True)
        result = original(scaler, optimizer, *a, **k)
        tracked.gradients.seal()
        return result

    def _average(self, params: list[Tensor], verb: str) -> tuple[list[Tensor], list[FlatGradients]]:
        """Returns the parameters that any rank has listed, and the buffers that hold their gradients."""
        reducer = self._engine.reducer
        cover = reducer.cover(params)
        if not cover and self._track_owners(params):
            cover = reducer.cover(params)
        agreed = True
        for gradients, listed in cover:
            notes = reducer.average(gradients, f"{verb} gradient set {gradients.number}", zlib.crc32(listed))
            agreed = agreed and not notes.settings_differ
        # Scripts often list only the parameters that have a gradient, which depends on a rank's own data.
        return params if agreed else reducer.listed_anywhere(cover), [gradients for gradients, _ in cover]

    def _track_owners(self, params: list[Tensor]) -> bool:
        """Look, once, for optimizers that were copied or built out of hvdrl's sight and have not stepped."""
        key = tuple(id(param) for param in params if isinstance(param, torch.nn.Parameter))
        if not key or key in self._searched:
            return False
        self._searched.add(key)
        position = {ident: index for index, ident in enumerate(key)}
        owners = []
        for thing in gc.get_objects():
            if issubclass(type(thing), Optimizer) and "param_groups" in vars(thing):
                places = [position[id(param)] for param in parameters(thing) if id(param) in position]
                owners += [(places, thing)] if places else []
        return any([self._engine.track(optimizer) for _, optimizer in sorted(owners, key=lambda o: o[0])])  # noqa: C419


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _intercept(patches: Patches, name: str, wrapper: Wrapper) -> None:
    """Replace the function inside torch's no-grad decorator, which reaches every reference to it."""
    outer = getattr(clip_grad, name, None)
    inner = getattr(outer, "__wrapped__", None)
    cells = [cell for cell in getattr(outer, "__closure__", None) or () if callable(cell.cell_contents)]
    if inner is None or len(cells) != 1:
        raise SetupError(
            f"hvdrl cannot intercept torch.nn.utils.clip_grad.{name} in torch {torch.__version__}, so it would "
            "clip each rank's own gradients. Install a torch version that hvdrl supports, or a newer hvdrl."
        )
    (cell,) = cells
    before = cell.cell_contents
    cell.cell_contents = patches.wrapped(before, wrapper)
    patches.on_undo(lambda: setattr(cell, "cell_contents", before))


def _refuse_ddp(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "DistributedDataParallel cannot be used inside an hvdrl job, which averages the gradients itself. "
        "Use the bare module, and remove the call to init_process_group."
    )
