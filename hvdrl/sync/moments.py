"""Merges one normaliser exactly through a sum, so that it can ride with the gradients. It does not wait for a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdrl.host import cuda
from hvdrl.sync import normalisers
from hvdrl.sync.normalisers import Moments

_TAG = 1_048_573  # A prime, whose square sums exactly in a float64.


class MomentsRider:
    """Each rank sends its count and two sums, taken about the mean on which the ranks last agreed.

    Three more numbers tell whether any rank has started again, and whether all ranks hold the same.
    """

    def __init__(
        self, ref: Callable[[], Any], is_intact: Callable[[], bool], stored: Callable[[], None]
    ) -> None:
        """`is_intact` says whether it has only taken samples since it was last `stored`."""
        self.follow = False
        """Whether it takes the leader's moments."""
        self._ref, self._is_intact, self._stored = ref, is_intact, stored
        self._roles = normalisers.fields(ref())
        held = [getattr(ref(), name) for name in self._roles]
        queued = [value for value in held if isinstance(value, Tensor) and cuda.is_queued(value)]
        self.device = queued[0].device if queued else torch.device("cpu")
        self.fits = not queued or len(queued) == len(held)
        """False if a part of it is on the host and a part is not."""
        self._xp: Any = torch if queued else np
        self.rebase()
        self._shapes = [tuple(part.shape) for part in self._base]
        self._sizes = [int(np.prod(shape)) for shape in self._shapes]
        self.fits &= self._shapes[1] == self._shapes[2] == np.broadcast_shapes(*self._shapes)
        self.length = sum(self._sizes) + 3

    def rebase(self) -> None:
        """What the normaliser holds now is the same on all ranks."""
        self._base = self._own = self._read()
        self._sent: Any = None
        self._mark = normalisers.count_mark(self._ref())

    def base(self) -> Moments:
        return Moments(*(normalisers.to_array(part) for part in self._base))

    def load(self, wire: Tensor, leads: bool) -> bool:
        normaliser, xp = self._ref(), self._xp
        if normaliser is None or normalisers.fields(normaliser) is not self._roles or not self._is_intact():
            return False
        if xp is torch or self._sent is None or normalisers.count_mark(normaliser) != self._mark:
            self._own = count, mean, var = self._read()
            if [tuple(part.shape) for part in self._own] != self._shapes:
                return False
            shift = mean - self._base.mean
            sums = xp.concatenate(
                [part.reshape(-1) for part in (count, count * shift, count * (var + shift**2))]
            )
            tag = (sums.view(xp.int64) % _TAG).sum() % _TAG
            notes = [(count < self._base.samples).any(), tag, tag * tag]
            self._sent = xp.concatenate([sums, xp.stack([xp.asarray(n, dtype=xp.float64) for n in notes])])
            self._mark = normalisers.count_mark(normaliser)
        (wire.numpy() if xp is np else wire)[:] = self._sent if leads or not self.follow else 0
        return True

    def store(self, wire: Tensor, ranks: int) -> None:
        xp, base = self._xp, self._base
        total: Any = wire.numpy() if xp is np else wire
        restarted, tags, squares = total[-3], total[-2], total[-1]
        alike = (tags * tags == ranks * squares) & (not self.follow)
        if xp is np and alike and self._own is not base and self._own.equals(base):
            self._own = base
        if xp is np and alike and self._own is base:
            return
        first, second, _ = self._sizes
        parts = total[:first], total[first : first + second], total[first + second : -3]
        count, shifts, squared = (
            part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)
        )
        repeats = (restarted == 0) * (0 if self.follow else ranks - 1)  # The base is in each rank's sums.
        count, squared = count - repeats * base.samples, squared - repeats * base.samples * base.var
        divisor = xp.where(count > 0, count, 1.0)
        var = squared / divisor - (shifts / divisor) ** 2
        merged = count, base.mean + shifts / divisor, xp.where(var > 0, var, 0.0)
        chosen = (xp.where(alike, own, new) for own, new in zip(self._own, merged, strict=True))
        normalisers.write(self._ref(), Moments(*chosen), xp)
        self.rebase()
        self._stored()

    def _read(self) -> Moments:
        if self._xp is np:
            return normalisers.read(self._ref())
        held = {
            name: getattr(self._ref(), name).detach().to(torch.float64, copy=True) for name in self._roles
        }
        return normalisers.moments(self._roles, held, torch)
