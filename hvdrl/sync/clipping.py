"""Averages early, for the code that uses gradients before the step: clips, norms and the loss scaler's check."""

import gc
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdrl.sync.copies import parameters
from hvdrl.sync.flat import FlatGradients
from hvdrl.sync.reducer import Reducer
from hvdrl.sync.tracked import Tracked


class Clipping:
    """What these do to the mean is the same on every rank, so the step need not average again."""

    def __init__(
        self,
        reducer: Reducer,
        optimizers: Callable[[], list[Optimizer]],
        track: Callable[[Optimizer], Tracked | None],
    ) -> None:
        self._reducer = reducer
        self._optimizers = optimizers
        self._track = track
        self._clipping = False
        self._searched: set[tuple[int, ...]] = set()

    @contextmanager
    def clip(self, listed: list[Tensor]) -> Iterator[list[Tensor]]:
        """Around a clip of these parameters. Gives those that any rank has listed."""
        params, averaged = self._average(listed, "clip")
        self._clipping = True
        try:
            yield params
        finally:
            self._clipping = False
        for gradients in averaged:
            gradients.guard()

    def for_norm(self, given: list[Tensor]) -> list[Tensor]:
        """The tensors whose norm to take. It is given gradients, so their parameters have to be looked up."""
        if self._clipping:
            return given
        owners = {id(p.grad): p for o in self._optimizers() for p in parameters(o) if p.grad is not None}
        params, averaged = self._average(
            [owners[id(t)] for t in given if id(t) in owners], "take the norm of"
        )
        for gradients in averaged:
            gradients.guard()
        means = [param.grad for param in params if param.grad is not None]
        return means + [tensor for tensor in given if id(tensor) not in owners]

    @contextmanager
    def unscale(self, optimizer: Optimizer) -> Iterator[None]:
        """Averaging first makes an overflow on one rank skip the step, and lower the scale, on all."""
        tracked = self._track(optimizer)
        if tracked:
            self._reducer.average(tracked.gradients, f"unscale {tracked.label}", scaled=True)
        yield
        if tracked:
            tracked.gradients.guard()

    def _average(self, params: list[Tensor], verb: str) -> tuple[list[Tensor], list[FlatGradients]]:
        """Returns the parameters that any rank has listed, and the buffers that hold their gradients."""
        reducer = self._reducer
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
        return any([self._track(optimizer) for _, optimizer in sorted(owners, key=lambda o: o[0])])  # noqa: C419
