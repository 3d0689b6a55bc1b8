"""Averages gradients over the ranks, once per backward pass, and knows which already are."""

import functools
import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from hvdrl.comm.lockstep import Lockstep
from hvdrl.comm.transports import Rows
from hvdrl.errors import UnsupportedError, warn
from hvdrl.fingerprint import checksum
from hvdrl.sync import finite
from hvdrl.sync.flat import SPARSE, FlatGradients

NEWS, _BROKEN = 1, 2

Cover = list[tuple[FlatGradients, bytes]]
"""Buffers, each with a flag per parameter: whether the caller listed it."""


class Notes(NamedTuple):
    """What the ranks wrote in the header's three free words: two digests, and flags."""

    kinds_differ: bool
    settings_differ: bool
    flags: int

    @classmethod
    def of(cls, rows: Rows) -> "Notes":
        kinds, settings, flags = zip(*rows, strict=True)
        return cls(len(set(kinds)) > 1, len(set(settings)) > 1, functools.reduce(operator.or_, flags))


class Reducer:
    def __init__(self, lockstep: Lockstep, name: Callable[[Tensor | None], str]) -> None:
        self.steps = 0
        self.expect_distinct = True
        """Whether the next gradients are the job's first, which should differ between ranks."""
        self._lockstep = lockstep
        self._name = name
        self._sets: list[FlatGradients] = []
        self._count = 0
        self._first_digest: int | None = None
        self._covers: dict[tuple[int, ...], Cover] = {}
        self._suspects: dict[FlatGradients, list[finite.Origin]] = {}
        self._device_logs: weakref.WeakKeyDictionary[FlatGradients, finite.DeviceLog] = (
            weakref.WeakKeyDictionary()
        )

    def gradients_of(self, params: Sequence[Tensor], compress: bool = False) -> FlatGradients:
        """The buffers for these parameters.

        They last as long as the parameters do, and not as long as an optimizer does: ranks collect
        garbage at different times, and must still choose the same buffers for a clip.
        """
        self._sets = [found for found in self._sets if any(p is not None for p in found.params())]
        self._covers.clear()
        ids = list(map(id, params))
        for found in self._sets:
            if list(map(id, found.params())) == ids and found.compress == compress:
                return found
        self._count += 1
        self._sets.append(FlatGradients(params, self._count, compress))
        return self._sets[-1]

    def cover(self, params: Sequence[Tensor]) -> Cover:
        """Few buffers that together hold these parameters; none if no optimizer trains any of them."""
        key = tuple(map(id, params))
        if key not in self._covers:
            left, chosen = set(key), []
            owned = [(found, set(map(id, found.params()))) for found in reversed(self._sets)]
            while left and owned:
                found, ids = max(owned, key=lambda entry: (len(entry[1] & left), -len(entry[1])))
                if not ids & left:
                    break
                chosen.append(found)
                left -= ids
            # A norm that spans trained and untrained parameters is a norm of means too.
            rest = [param for param in params if id(param) in left and param.requires_grad]
            if chosen and rest:
                chosen.append(self.gradients_of(rest))
            if not chosen:
                return []
            listed = set(key)
            chosen.sort(key=lambda found: found.number)
            self._covers[key] = [(found, bytes(id(p) in listed for p in found.params())) for found in chosen]
        return self._covers[key]

    def listed_anywhere(self, cover: Cover) -> list[Tensor]:
        """The parameters that are flagged on any rank, in one order for all."""
        ranks = self._lockstep.gather("agree on what to clip", [listed for _, listed in cover]).values()
        params = {
            id(param): param
            for (gradients, _), *flags in zip(cover, *ranks, strict=True)
            for param, *listed in zip(gradients.params(), *flags, strict=True)
            if param is not None and any(listed)
        }
        return list(params.values())

    def average(
        self, gradients: FlatGradients, what: str, settings: int = 0, flags: int = 0, scaled: bool = False
    ) -> Notes:
        """Replace each gradient by its mean."""
        lockstep, params = self._lockstep, gradients.params()
        needed = scaled or not gradients.is_averaged(params)
        kinds, origin = self._prepare(gradients, params, scaled) if needed else (gradients.kinds, None)
        own = [zlib.crc32(kinds), settings, flags | _BROKEN if origin else flags]

        start, waited = perf_counter(), lockstep.seconds_waiting
        # Loaded even if not needed here, since another rank may have gone through another backward pass.
        wires = [buffer.load(lockstep.size) for buffer in gradients.buffers]
        done, rows = lockstep.sum(f"{what} (shapes {gradients.layout})", wires, needed, own)
        for buffer in gradients.buffers if done else ():
            buffer.store(lockstep.size, len(rows))
        lockstep.seconds_summing += perf_counter() - start - (lockstep.seconds_waiting - waited)

        notes = Notes(False, False, own[-1]) if rows.count(own) == len(rows) else Notes.of(rows)
        if not done:
            return notes
        if notes.kinds_differ:
            everyone = lockstep.gather("say which gradients exist", kinds).values()
            kinds = bytes(map(max, zip(*everyone, strict=True)))
        if notes.kinds_differ or SPARSE in kinds:
            gradients.hand_out(params, kinds)
        gradients.kinds = kinds
        self._suspects.pop(gradients, None)
        if notes.flags & _BROKEN:
            found = lockstep.gather("trace a gradient that is not finite", origin).values()
            self._suspects[gradients] = [origin for origin in found if origin]
        gradients.seal()
        return notes

    def require_finite(self, gradients: FlatGradients) -> None:
        """Raise only at the step: until then the script may still clip the gradients or skip them."""
        origins = self._suspects.pop(gradients, None)
        if origins and finite.first_broken([p.grad for p in gradients.params() if p is not None]) is not None:
            raise finite.error(origins)

    def device_faults(self) -> list[finite.Origin]:
        found = []
        for gradients, log in self._device_logs.items():
            pairs = zip(gradients.params(), gradients.views, strict=True)
            names = [self._name(param) for param, view in pairs if view is not None]
            found += log.origins(self._lockstep.rank, names.__getitem__)
        return found

    def _prepare(
        self, gradients: FlatGradients, params: Sequence[Tensor | None], scaled: bool
    ) -> tuple[bytes, finite.Origin | None]:
        """Collect this rank's gradients, and look at them while they are still its own."""
        kinds = gradients.gather(params)
        if self.expect_distinct:
            self.expect_distinct = False
            self._first_digest = _digest(gradients)
        if all(buffer.flat.is_cpu for buffer in gradients.buffers):
            if not scaled and any(finite.may_be_broken(buffer.flat) for buffer in gradients.buffers):
                index = finite.first_broken(gradients.views)
                if index is not None:
                    return kinds, finite.Origin(
                        self.steps + 1, self._lockstep.rank, self._name(params[index])
                    )
        elif torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "A gradient step captured in a CUDA graph is replayed without Python, so it would never be "
                "averaged. Capture the forward and backward passes only, and clip and step outside the graph."
            )
        elif not scaled:
            log = self._device_logs.setdefault(gradients, finite.DeviceLog())
            log.note([view for view in gradients.views if view is not None], self.steps + 1)
        return kinds, None

    def warn_if_identical(self) -> None:
        """Called on all ranks at the first step."""
        digests = list(self._lockstep.gather("compare the first gradients", self._first_digest).values())
        if digests[0] is not None and len(digests) > 1 and len(set(digests)) == 1 and self._lockstep.leads:
            warn(
                "All ranks computed exactly the same first gradient, so they seem to train on the same samples "
                "and more ranks add nothing. Give each its part with hvdrl.shard(), or add hvdrl.rank() to the "
                "seed of the generator that draws the samples."
            )


def _digest(gradients: FlatGradients) -> int | None:
    """None for all zeros, which says nothing about the data."""
    flats = [buffer.flat for buffer in gradients.buffers]
    return sum(map(checksum, flats)) if any(flat.count_nonzero() for flat in flats) else None
