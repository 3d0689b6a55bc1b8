"""Traces a gradient that is not finite to the rank that computed it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdrl.errors import SyncError


class Origin(NamedTuple):
    step: int
    rank: int
    tensor: str


def may_be_broken(flat: Tensor) -> bool:
    """One pass over a host buffer. A sum that merely overflows is a false alarm."""
    total = flat.sum().item()
    return not (math.isfinite(total.real) and math.isfinite(total.imag))


def first_broken(grads: Sequence[Tensor | None]) -> int | None:
    for index, grad in enumerate(grads):
        if grad is not None and not torch.isfinite(grad.to_dense()).all():
            return index
    return None


def error(origins: list[Origin]) -> SyncError:
    """Once it has been averaged the fault is on every rank, so only the earliest step counts."""
    first = min(origin.step for origin in origins)
    lines = [
        f"Rank {origin.rank} computed a gradient that is not finite at step {first}, for {origin.tensor}."
        for origin in sorted(origins)
        if origin.step == first
    ]
    return SyncError(
        "\n".join(lines)
        + "\nLook for NaN or infinity in that rank's data and loss, or lower the learning rate."
    )


class DeviceLog:
    """The same for GPU gradients, kept on the device and read at the replica check, so no step waits."""

    def __init__(self) -> None:
        self._first: Tensor | None = None  # Per gradient, the step at which it broke; 0 if it never has.

    def note(self, grads: Sequence[Tensor], step: int) -> None:
        norms = torch._foreach_norm(list(grads), math.inf)
        broken = torch.stack([norm.float() for norm in norms]).isfinite().logical_not_()
        if self._first is None or len(self._first) != len(grads):
            self._first = torch.zeros_like(broken, dtype=torch.int64)
        self._first.masked_fill_(broken & (self._first == 0), step)

    def origins(self, rank: int, name: Callable[[int], str]) -> list[Origin]:
        steps = [] if self._first is None else self._first.tolist()
        found = [(step, index) for index, step in enumerate(steps) if step]
        return [Origin(min(found)[0], rank, name(min(found)[1]))] if found else []
