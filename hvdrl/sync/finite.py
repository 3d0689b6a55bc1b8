"""Traces a gradient that is not finite to the rank that computed it."""

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdrl.errors import SyncError

_NEVER = torch.iinfo(torch.int64).max


class Origin(NamedTuple):
    """Where a gradient first stopped being finite."""

    step: int
    rank: int
    tensor: str


def may_be_broken(total: complex) -> bool:
    """From the sum of a host buffer, which takes one pass. A sum that merely overflows is a false alarm."""
    return not (math.isfinite(total.real) and math.isfinite(total.imag))


def first_broken(grads: Sequence[Tensor | None]) -> int | None:
    """The position of the first gradient that holds NaN or infinity."""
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
    """The same for a GPU's buffer, kept on the device and read at the replica check, so that no step waits.

    Its verdict is the host's: a gradient counts only if a step is taken while it is still broken.
    """

    def __init__(self, flat: Tensor, params: Sequence[Tensor], starts: Sequence[int]) -> None:
        self.device = flat.device
        self._flat = flat
        self._params = [weakref.ref(param) for param in params]
        self._ends = starts[1:]
        self._starts = torch.tensor(starts, device=flat.device)
        # The earliest fault, as its step times the buffer's length, plus its place in the buffer.
        self._first = torch.full((), _NEVER, dtype=torch.int64, device=flat.device)
        self._suspect: tuple[Tensor, Tensor] | None = None

    def scan(self, again: bool) -> None:
        """While the buffer holds this rank's own gradients, or `again` their mean. NaN counts as the largest value."""
        peak, place = self._flat.abs().max(0)
        if not again:
            self._suspect = peak < math.inf, place
        elif self._suspect:
            self._suspect = self._suspect[0] | (peak < math.inf), self._suspect[1]

    def scan_apart(self, grads: Sequence[Tensor | None]) -> None:
        """While the parameters hold this rank's own gradients, and the buffer does not."""
        zero = self._flat.new_zeros(1)
        filled = [zero if grad is None or not grad.numel() else grad for grad in grads]
        peak, position = torch.stack(torch._foreach_norm(filled, math.inf)).max(0)
        self._suspect = peak < math.inf, self._starts.take(position)

    def clear(self) -> None:
        self._suspect = None

    def commit(self, step: int | Tensor, look_again: bool) -> None:
        """At a step. `look_again` if the script has had a chance to mend the mean, which the buffer holds."""
        if self._suspect is None:
            return
        (fine, place), self._suspect = self._suspect, None
        if look_again:
            fine = fine | (self._flat.abs().max() < math.inf)
        fault = (place + step * self._flat.numel()).masked_fill_(fine, _NEVER)
        self._first.clamp_(max=fault)

    def take(self, rank: int, name: Callable[[Tensor | None], str]) -> list[Origin]:
        """Waits for the device."""
        first = int(self._first)
        if first == _NEVER:
            return []
        self._first.fill_(_NEVER)
        step, place = divmod(first, self._flat.numel())
        return [Origin(step, rank, name(self._params[bisect_right(self._ends, place)]()))]
