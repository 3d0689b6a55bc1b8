"""Merges state outside the optimizers at each step, in tensors that travel with the gradients, under their header."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hvdrl.sync import slots
from hvdrl.sync.holders import data_of
from hvdrl.sync.slots import Slot


class Rider(Protocol):
    """Something that is merged through a sum of float64 numbers."""

    length: int
    device: torch.device

    def load(self, wire: Tensor, leads: bool) -> bool:
        """Write this rank's part. False if what it holds is no longer what the ranks agreed to merge."""

    def store(self, wire: Tensor, ranks: int) -> None: ...


class Tensors:
    """Slots of floating-point tensors on one device. They take the ranks' mean, or else `follow` the leader."""

    def __init__(self, members: Sequence[Slot], follow: bool) -> None:
        self._members, self._follow = members, follow
        values = [slot.get() for slot in members]
        self._forms = [(value.shape, value.device) for value in values]
        self._starts = [0, *accumulate(value.numel() for value in values)]
        self._views: list[Tensor] = []
        self._values: list[Tensor] = []
        self.length, self.device = self._starts[-1], values[0].device

    def load(self, wire: Tensor, leads: bool) -> bool:
        values = [slot.get() for slot in self._members]
        if self._forms != [(v.shape, v.device) if isinstance(v, Tensor) else None for v in values]:
            return False
        self._views = self._views or [
            wire[start : start + value.numel()].view(value.shape)
            for start, value in zip(self._starts, values, strict=False)
        ]
        self._values = list(map(data_of, values))  # Unseen by autograd, whose graphs may still hold them.
        if self._follow and not leads:
            wire.zero_()
        else:
            torch._foreach_copy_(self._views, self._values)
        return True

    def store(self, wire: Tensor, ranks: int) -> None:
        if not self._follow:
            wire.div_(ranks)
        values, self._values = self._values, []
        with torch.inference_mode(any(map(Tensor.is_inference, values))):
            torch._foreach_copy_(values, self._views)


class Single:
    """Any other slot. Whole numbers are rounded up, and what that adds is taken off at the next step."""

    def __init__(self, slot: Slot, follow: bool, start: Tensor | None) -> None:
        """Given its `start`, it refuses to load once it has gone most of the way back there."""
        value = slot.get()
        self.was_reset = False
        self._slot, self._follow, self._form = slot, follow, slot.form()
        self._start = None if start is None else start.double().numpy()
        self._last: np.ndarray | None = None
        self._is_whole = not value.is_floating_point() if isinstance(value, Tensor) else _is_whole(value)
        self.length, self.device = slots.size(value), slots.as_tensor(value).device

    def load(self, wire: Tensor, leads: bool) -> bool:
        if self._slot.form() != self._form:
            return False
        wire.copy_(slots.as_tensor(self._slot.get()).reshape(-1))
        if self._start is not None and self._last is not None:
            before, now = np.abs(self._last - self._start), np.abs(wire.numpy() - self._start)
            self.was_reset |= bool((before - now).max() > 0.5 * max(before.max(), np.abs(self._last).max()))
        if self._slot.excess is not None:
            wire.sub_(self._slot.excess)
        if self._follow and not leads:
            wire.zero_()
        return not self.was_reset

    def store(self, wire: Tensor, ranks: int) -> None:
        if not self._follow:
            wire.div_(ranks)
        if self._is_whole:
            rounded = (wire - 1e-6).ceil()
            self._slot.excess, wire = rounded - wire, rounded
        if self._start is not None:
            self._last = wire.numpy().copy()
        self._slot.write(wire.view(np.shape(self._slot.get())))


class Riders:
    """All ranks have the same ones, since they are chosen only when the ranks compare what they hold."""

    def __init__(self, riders: Sequence[Rider] = ()) -> None:
        by_device: dict[str, list[Rider]] = defaultdict(list)
        for rider in riders:
            by_device[rider.device.type].append(rider)
        self.wires: list[Tensor] = []
        self._parts: list[tuple[Rider, Tensor]] = []
        for _, members in sorted(by_device.items()):
            lengths = [rider.length for rider in members]
            with torch.inference_mode(False):
                self.wires.append(torch.zeros(sum(lengths), dtype=torch.float64, device=members[0].device))
                self._parts += zip(members, self.wires[-1].split(lengths), strict=True)

    def load(self, leads: bool) -> bool:
        """Fill the wires. If it returns False on any rank, none may `store`."""
        return all([rider.load(part, leads) for rider, part in self._parts])  # noqa: C419

    def store(self, ranks: int) -> None:
        for rider, part in self._parts:
            rider.store(part, ranks)


def in_groups(members: Sequence[Slot], follow: bool) -> list[Rider]:
    """Riders for these slots, as few as can be."""
    groups: dict[str, list[Slot]] = defaultdict(list)
    singles: list[Rider] = []
    for slot in members:
        if isinstance(value := slot.get(), Tensor) and value.is_floating_point():
            groups[value.device.type].append(slot)
        else:
            singles.append(Single(slot, follow, None))
    return [*(Tensors(group, follow) for group in groups.values()), *singles]


def _is_whole(value: Any) -> bool:
    return np.asarray(value).dtype.kind != "f"
