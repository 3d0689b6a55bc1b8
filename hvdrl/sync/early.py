"""Sums a large model's gradients in buckets, during the backward pass that is expected to be the last.

The buckets carry copies. Each rank keeps its own gradients until all have confirmed, at the step, that those copies
still hold. If not, the sums are thrown away and the usual one follows, so a wrong expectation costs only time.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hvdrl.base.messages import log
from hvdrl.comm.lanes import Lane
from hvdrl.comm.lockstep import Lockstep
from hvdrl.host import cuda
from hvdrl.sync.buffer import Bucket
from hvdrl.sync.flat import FlatGradients, Params
from hvdrl.sync.forecast import Forecast
from hvdrl.sync.holders import Touches, gradient_of

_IDLE, _TOUCHED = 0, 1  # In a header, in place of the digest of a rank's passes.
_PATIENCE = 3  # Sums between two checks that may be in vain, although the passes were the expected ones.


class Round:
    """What has happened to an optimizer's gradients on this rank since their last average."""

    def __init__(self, size: int) -> None:
        self.passes = [0] * size
        """How many backward passes have reached each parameter."""
        self.arrivals = [0] * size
        """When the latest did, by the clock, which counts them all."""
        self.clock = self.touched_at = 0
        self.held = False
        """Whether the script has held one of the gradients."""
        self.spoiled = False
        """Whether a copy may be out of date, or could not be made."""
        self.streams: set[object] = set()
        self.copied: dict[int, tuple[int, int] | None] = {}
        """The stamp that each gradient had when it was copied."""
        self.digest = _IDLE

    def end(self, gradients: FlatGradients, params: Params) -> None:
        if not self.clock:
            return
        present = (at for at, param in zip(self.arrivals, params, strict=True) if at and _stamp(param))
        touched = min(present, default=0) <= self.touched_at
        held = self.held or gradients.are_held(params)
        self.digest = _TOUCHED if touched or held else 2 + hash(tuple(self.passes)) % 2**32


class EarlySum:
    """Of one optimizer's gradients. Its hooks run inside the backward pass, and never wait for another rank."""

    def __init__(
        self, gradients: FlatGradients, lockstep: Lockstep, touches: Touches, allowed: Callable[[], bool]
    ) -> None:
        self.gradients = gradients
        self.layout = gradients.layout
        self.lane: Lane | None = None
        self.rounds = self.in_vain = 0
        """Both since the last replica check."""
        self._lockstep = lockstep
        self._touches = touches
        self._allowed = allowed
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._forecast: Forecast[tuple[tuple[int, ...], tuple[int, ...]]] = Forecast()
        self._expected: tuple[int, ...] | None = None
        self._order: list[tuple[int, int]] = []  # Of the buckets, by buffer and number.
        self._latest: dict[int, weakref.ref[Tensor]] = {}
        self._round = Round(len(gradients.views))
        self._is_aside = False
        self._hooks = [
            param.register_post_accumulate_grad_hook(torch.compiler.disable(partial(self._arrive, index)))
            for index, param in enumerate(gradients.params())
            if param is not None and param.requires_grad
        ]

    def is_complete(self, params: Params) -> bool:
        """Ends the round. Whether every bucket is on its way, with this rank's gradients as they are now."""
        self._touches.unwatch(self._touch)
        found = self._round
        found.end(self.gradients, params)
        return (
            found.digest > _TOUCHED
            and self._may_start()
            and self.started == len(self._order)
            and tuple(found.passes) == self._expected
            and self.gradients.fit(params, range(len(params)))
            and all(_stamp(params[index]) == stamp for index, stamp in found.copied.items())
        )

    def finish(self, what: str, complete: bool) -> bool:
        """A collective. Returns whether the buffers now hold the mean. In any case they are free again."""
        lockstep, found = self._lockstep, self._round
        with lockstep.transferring(what, (self.started, complete, found.digest)) as rows:
            if len(rows) < lockstep.size:
                self.set_aside()
                return False
            counts, verdicts, digests = zip(*rows, strict=True)
            summed = all(verdicts)
            if self.lane:
                self.lane.finish(max(counts), self._store if summed else None)
        self._round, self._is_aside = Round(len(found.passes)), False
        if summed:
            lockstep.watch_queued(what, [buffer.flat for buffer in self.gradients.buffers])
        elif any(counts):
            log.debug("gradients: the early sum of set %d is thrown away", self.gradients.number)
        if any(digests):
            self.rounds += 1
            self.in_vain += not summed and any(counts) and tuple(found.passes) == self._expected
            expected = self._forecast.after(None if _TOUCHED in digests else (tuple(found.passes), digests))
            self._expected = expected[0] if expected else None
            if expected and not self._order:
                self._open(found.arrivals)
        return summed

    def set_aside(self) -> None:
        """Leave the buffers to sums that cannot be finished now, as when a rank has left the loop."""
        if self.started and not self._is_aside:
            self.gradients.lay_out(self.gradients.params())
        self._is_aside = True

    @property
    def started(self) -> int:
        return self.lane.started if self.lane else 0

    def close(self) -> None:
        self._touches.unwatch(self._touch)
        for hook in self._hooks:
            hook.remove()
        if self.lane:
            self.lane.close()

    def _open(self, arrivals: list[int]) -> None:
        """A collective. The buckets will travel in the order in which the leader's were complete."""
        own = sorted(
            (max(arrivals[index] for index in bucket.positions), place, number)
            for place, buffer in enumerate(self.gradients.buffers)
            for number, bucket in enumerate(buffer.buckets)
        )
        self._order = [entry[1:] for entry in self._lockstep.broadcast("plan the early sums", own)]
        self.lane = self._lockstep.open_lane([self._bucket(n).span.wire for n in range(len(self._order))])

    def _bucket(self, turn: int) -> Bucket:
        place, number = self._order[turn]
        return self.gradients.buffers[place].buckets[number]

    def _store(self, turn: int) -> None:
        self._bucket(turn).span.store(self._lockstep.size, self._lockstep.size)

    def _may_start(self) -> bool:
        blocked = self._is_aside or self._round.spoiled or self._round.held or self.in_vain >= _PATIENCE
        return (
            self.lane is not None and not blocked and self.layout == self.gradients.layout and self._allowed()
        )

    def _touch(self) -> None:
        self._round.touched_at = self._round.clock
        self._round.spoiled |= bool(self._round.copied)

    def _arrive(self, index: int, param: Tensor) -> None:
        with self._lock:
            found = self._round
            found.clock += 1
            found.passes[index] += 1
            found.arrivals[index] = found.clock
            found.streams.add(cuda.current_stream(param.device))
            self._touches.watch(self._touch, self.gradients.ids)
            if gradient_of(param) is not None:
                # A new gradient cannot be in the script's hands yet, and autograd still holds its memory.
                before, self._latest[index] = self._latest.get(index), weakref.ref(gradient_of(param))
                if before is self._latest[index] or self.gradients.is_in_place(index, param):
                    found.held |= self.gradients.is_held(index, param)
            if self._expected and found.passes[index] == self._expected[index]:
                self._start_ready(self._expected)

    def _start_ready(self, expected: tuple[int, ...]) -> None:
        found, gradients = self._round, self.gradients
        while self.lane and self.started < len(self._order) and self._may_start():
            positions, span = self._bucket(self.started)
            if any(found.passes[index] != expected[index] for index in positions):
                return
            params = gradients.params()
            if new := [index for index in positions if index not in found.copied]:
                # A copy is queued on one stream, and could overtake a gradient that another one computes.
                crossed = len(found.streams - {None}) > 1
                if (
                    crossed
                    or not gradients.fit(params, new)
                    or (not found.copied and gradients.is_lent(params))
                ):
                    found.spoiled = True
                    return
                gradients.copy_out(params, new)
                found.copied |= {index: _stamp(params[index]) for index in new}
            self.lane.start(span.load(self._lockstep.size))


class EarlySums:
    """Those of a job. All ranks have the same ones, since they are made and dropped only when all are there."""

    def __init__(self, lockstep: Lockstep, touches: Touches, allowed: Callable[[], bool]) -> None:
        self._lockstep = lockstep
        self._touches = touches
        self._allowed = allowed
        self._sums: dict[int, EarlySum] = {}

    def of(self, gradients: FlatGradients) -> EarlySum | None:
        return self._sums.get(gradients.number)

    def consider(self, gradients: FlatGradients) -> None:
        """After a sum at the step, which has shown that the ranks have the same buffers."""
        old = self.of(gradients)
        if (old and old.layout == gradients.layout) or len(self._lockstep.active) < self._lockstep.size:
            return
        if old:
            self._sums.pop(gradients.number).close()
        if gradients.large and gradients.watchable:
            self._sums[gradients.number] = EarlySum(gradients, self._lockstep, self._touches, self._allowed)

    def review(self, ending: bool) -> None:
        """A collective, at a replica check. Drop those that have been out of use, or all if the job is `ending`."""
        if not self._sums:
            return
        own = {
            number: (early.started, early.rounds and any(p is not None for p in early.gradients.params()))
            for number, early in self._sums.items()
        }
        ranks = self._lockstep.gather("review the early sums", own).values()
        for number, early in list(self._sums.items()) if len(ranks) == self._lockstep.size else ():
            counts, in_use = zip(*(rank[number] for rank in ranks), strict=True)
            early.rounds = early.in_vain = 0
            if ending or not all(in_use):
                if early.lane and any(counts):
                    with self._lockstep.transferring("finish the early sums", (0, 0, 0)):
                        early.lane.finish(max(counts), None)
                self._sums.pop(number).close()

    def close(self) -> None:
        while self._sums:
            self._sums.popitem()[1].close()


def _stamp(param: Tensor | None) -> tuple[int, int] | None:
    grad = None if param is None else gradient_of(param)
    return None if grad is None else (id(grad), grad._version)
