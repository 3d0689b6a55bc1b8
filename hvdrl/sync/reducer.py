"""Averages gradients over the ranks, once per backward pass, and knows which already are."""

import functools
import operator
import threading
import zlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import NO_NOTES, Lockstep, Summed
from hvdrl.comm.transports import Rows
from hvdrl.errors import UnsupportedError
from hvdrl.host import cuda
from hvdrl.sync import finite, noise
from hvdrl.sync.capture import Capture
from hvdrl.sync.early import EarlySums
from hvdrl.sync.flat import SPARSE, FlatGradients, Params
from hvdrl.sync.holders import Touches, gradient_of
from hvdrl.sync.reviews import Reviews

NEWS, _BROKEN = 1, 2
"""Flags in a header. `reviews` has the next two."""

Cover = list[tuple[FlatGradients, bytes]]
"""Buffers, each with a flag per parameter: whether the caller listed it."""


class Notes(NamedTuple):
    """Whether there was a sum, and what the ranks wrote in the header's free words: two digests, and flags."""

    summed: bool
    kinds_differ: bool
    settings_differ: bool
    flags: int

    @classmethod
    def of(cls, summed: bool, rows: Rows) -> "Notes":
        kinds, settings, flags = zip(*rows, strict=True)
        return cls(summed, len(set(kinds)) > 1, len(set(settings)) > 1, functools.reduce(operator.or_, flags))


class Look(NamedTuple):
    """What a rank has found in its own gradients: where they are not finite, and at some steps their length."""

    origin: finite.Origin | None
    length: Tensor | None


class Reducer:
    """Owns the flat buffers, and runs each sum."""

    def __init__(
        self,
        lockstep: Lockstep,
        state: JobState,
        name: Callable[[Tensor | None], str],
        own_gradients: Callable[[list[Tensor], list[Any]], None],
        meter: noise.Noise,
        reviews: Reviews,
    ) -> None:
        """`own_gradients` sees them before each average, with the sum of each part that is on the host."""
        self.count = 0
        """How many sets of buffers there have been. A set's number is part of its headers."""
        self.touches = Touches()
        self.early = EarlySums(lockstep, self.touches, self._may_sum_early)
        self._has_graphs = False
        self._noise = meter
        self._reviews = reviews
        self._state = state
        self._own_gradients = own_gradients
        self._lockstep = lockstep
        self._name = name
        self.sets: list[FlatGradients] = []
        self._covers: dict[tuple[int, ...], Cover] = {}
        self._suspects: dict[FlatGradients, list[finite.Origin]] = {}
        self._committed: dict[finite.DeviceLog, None] = {}  # Since the last check.
        self._captures: dict[int, Capture] = {}  # By thread.

    def gradients_of(self, params: Sequence[Tensor], compress: bool = False) -> FlatGradients:
        """The buffers for these parameters.

        They last as long as the parameters do, and not as long as an optimizer does: ranks collect
        garbage at different times, and must still choose the same buffers for a clip.
        """
        self.sets = [found for found in self.sets if any(p is not None for p in found.params())]
        self._covers.clear()
        ids = list(map(id, params))
        for found in self.sets:
            if list(map(id, found.params())) == ids and found.compress == compress:
                return found
        self.count += 1
        self.sets.append(FlatGradients(params, self.count, compress, self.touches))
        self.sets[-1].adopts = not self._has_graphs
        if not self.sets[-1].watchable:
            self.touches.watch_plain()
        return self.sets[-1]

    def forget(self, gradients: FlatGradients) -> None:
        self.sets = [found for found in self.sets if found is not gradients]
        self._covers.clear()

    def cover(self, params: Sequence[Tensor]) -> Cover:
        """Few buffers that together hold these parameters; none if no optimizer trains any of them."""
        key = tuple(map(id, params))
        if key not in self._covers:
            left, chosen = set(key), []
            owned = [(found, set(map(id, found.params()))) for found in reversed(self.sets)]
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

    @property
    def capture(self) -> Capture | None:
        """Of the CUDA graph that this thread is capturing."""
        return self._captures.get(threading.get_ident()) if self._captures else None

    def prepare_capture(self) -> None:
        """Before a capture begins. It can hold a sum only if there is an optimizer."""
        if self.sets:
            self._lockstep.prepare_capture()

    def begin_capture(self) -> None:
        self._captures[threading.get_ident()] = Capture()
        self.doubt_all()

    def end_capture(self) -> Capture | None:
        """What was captured has not run, so nothing is averaged yet."""
        self.doubt_all()
        return self._captures.pop(threading.get_ident(), None)

    def doubt_all(self) -> None:
        """A CUDA graph writes to gradients without a sign, at the addresses that they had when it was captured."""
        self._has_graphs = True
        for gradients in self.sets:
            gradients.fresh = gradients.adopts = False

    def average(
        self, gradients: FlatGradients, what: str, settings: int = 0, flags: int = 0, scaled: bool = False
    ) -> Notes:
        """Replace each gradient by its mean."""
        lockstep, params = self._lockstep, gradients.params()
        edited = gradients.fresh and self.touches.unseen.isdisjoint(gradients.ids)
        self.touches.unseen -= gradients.ids
        look = self._finish_early(gradients, params, what, scaled)
        summed_early = look is not None
        stale = summed_early or scaled or not gradients.is_averaged(params)
        again = not stale and gradients.doubted
        if again:
            log.debug("gradients: averaged again to %s, since the script may have edited them", what)
        needed = stale or again
        kinds = gradients.kinds
        if needed:
            kinds = gradients.take_over(params) if summed_early else gradients.gather(params)
            look = look or self._look(gradients, params, scaled, again)
        origin, length = look or (None, None)
        riders, raised = ([], 0) if self.capture else self._reviews.depart(params)
        own = [zlib.crc32(kinds), settings, flags | raised | (_BROKEN if origin else 0)]

        def load() -> list[Tensor]:
            if summed_early:
                return riders
            if not needed:  # Another rank has gone through one more backward pass.
                gradients.gather(params)
            if (weight := self._state.weight) is not None:
                for buffer in gradients.buffers:
                    buffer.flat.mul_(weight)
            return [buffer.whole.load(lockstep.size) for buffer in gradients.buffers] + riders

        start, waited = perf_counter(), lockstep.seconds_waiting
        done, rows = self._sum(f"{what} (shapes {gradients.layout})", load, needed, own)
        if done:
            for buffer in () if summed_early else gradients.buffers:
                buffer.whole.store(lockstep.size, len(rows))
            gradients.scatter()
        lockstep.seconds_summing += perf_counter() - start - (lockstep.seconds_waiting - waited)

        notes = Notes(done, False, False, own[-1]) if rows.count(own) == len(rows) else Notes.of(done, rows)
        self._reviews.arrive(done and bool(riders), notes.flags, len(rows))
        if not done:
            return notes
        if length is not None and not edited:
            mean = noise.square([buffer.flat for buffer in gradients.buffers])
            self._noise.note(gradients, self._state.steps, length, mean)
        if notes.kinds_differ:
            everyone = lockstep.gather("say which gradients exist", kinds).values()
            kinds = bytes(map(max, zip(*everyone, strict=True)))
        if notes.kinds_differ or SPARSE in kinds:
            gradients.hand_out(params, kinds)
        gradients.kinds = kinds
        earlier = self._suspects.pop(gradients, None)
        if notes.flags & _BROKEN:
            found = lockstep.gather("trace a gradient that is not finite", origin).values()
            self._suspects[gradients] = (
                earlier if again and earlier else [origin for origin in found if origin]
            )
        for faults in gradients.logs if scaled or not needed else ():
            faults.clear()
        if gradients.logs and (capture := self.capture):
            capture.buffers += gradients.buffers
        if not (summed_early or self._has_graphs):
            self.early.consider(gradients)
        gradients.seal()
        return notes

    def mean_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank. One that is on a GPU stays there."""
        lockstep, what = self._lockstep, "average a closure's loss"
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1
        queued = is_tensor and cuda.is_queued(loss)
        own = loss if isinstance(loss, (int, float)) else loss.item() if is_tensor and not queued else None
        ranks = lockstep.gather(what, (queued, own)).values()
        if all(queued for queued, _ in ranks):
            total = loss.detach().to(torch.float64, copy=True).reshape(1)
            summed = self._sum(what, lambda: [total], True)
            return (total / len(summed.notes)).to(loss.dtype).reshape(loss.shape)
        if any(queued for queued, _ in ranks):
            own = loss.item() if queued else own
            ranks = lockstep.gather(what, (False, own)).values()
        if own is None:
            return loss
        losses = [value for _, value in ranks if value is not None]
        mean = sum(losses) / len(losses)
        return torch.full_like(loss, mean) if is_tensor else mean

    def require_finite(self, gradients: FlatGradients, just_averaged: bool) -> None:
        """Called at the step: until then the script may still clip the gradients or skip them."""
        origins = self._suspects.pop(gradients, None)
        if origins and finite.first_broken([p.grad for p in gradients.params() if p is not None]) is not None:
            raise finite.error(origins)
        if logs := gradients.logs:
            if not just_averaged:
                gradients.gather(gradients.params())
                gradients.seal()
            for faults in logs:
                capture = self.capture
                faults.commit(
                    capture.step(faults.device) if capture else self._state.steps + 1, not just_averaged
                )
            self._committed.update(dict.fromkeys(logs))

    def note_replay(self, capture: Capture) -> None:
        capture.set_clock(self._state.steps)
        self._committed.update(dict.fromkeys(buffer.log for buffer in capture.buffers if buffer.log))

    def device_faults(self) -> list[finite.Origin]:
        logs, self._committed = self._committed, {}
        return [origin for log in logs for origin in log.take(self._lockstep.rank, self._name)]

    def _sum(
        self, what: str, load: Callable[[], list[Tensor]], needed: bool, notes: Sequence[int] = NO_NOTES
    ) -> Summed:
        capture = self.capture
        if capture is None:
            return self._lockstep.sum(what, load, needed, notes)
        if self._lockstep.no_capture:
            raise UnsupportedError(
                f"{call_site()}: a CUDA graph cannot hold the average of the gradients, because "
                f"{self._lockstep.no_capture}. Or capture only the forward and backward passes, and clip and "
                "step outside the graph."
            )

        def load_and_record() -> list[Tensor]:
            capture.sums.append(what)
            capture.wires += (wires := load())
            return wires

        return self._lockstep.sum(f"capture and later {what}", load_and_record, needed, notes, captured=True)

    def _may_sum_early(self) -> bool:
        return self._state.weight is None and not (self._has_graphs or self._state.suspended)

    def _finish_early(self, gradients: FlatGradients, params: Params, what: str, scaled: bool) -> Look | None:
        """None unless the sums that the backward pass has started give the mean."""
        early, lockstep = self.early.of(gradients), self._lockstep
        if early is None:
            return None
        if self.capture:
            early.set_aside()
            return None
        complete = early.is_complete(params)
        look = (
            self._look(gradients, params, scaled, apart=True) if complete else None
        )  # While the bytes move.
        start, waited = perf_counter(), lockstep.seconds_waiting
        summed = early.finish(what, complete)
        lockstep.seconds_summing += perf_counter() - start - (lockstep.seconds_waiting - waited)
        return look if summed else None

    def _look(
        self, gradients: FlatGradients, params: Params, scaled: bool, again: bool = False, apart: bool = False
    ) -> Look:
        """At this rank's own gradients. They are in the buffers, or else `apart`, with their parameters."""
        logs, capture, step = gradients.logs, self.capture, self._state.steps
        if logs and not capture and cuda.is_capturing(logs[0].device):
            raise UnsupportedError(
                f"{call_site()}: this step is part of a CUDA graph whose capture hvdrl did not see begin, so its "
                "replays would not be averaged. Capture it with torch.cuda.graph, inside the job and in this thread."
            )
        grads = [None if p is None else gradient_of(p) for p in params] if apart else gradients.views
        own = [grad for grad in grads if grad is not None] if apart else [b.flat for b in gradients.buffers]
        totals = [part.sum().item() for part in own if not cuda.is_queued(part)]
        if not capture:
            self._own_gradients(own, totals)
        measured = own and noise.is_measured(step) and self._state.weight is None and not (again or capture)
        length = noise.square(own) if measured else None
        if scaled:
            return Look(None, length)
        for buffer in gradients.buffers if logs else ():
            if buffer.log and apart:
                buffer.log.scan_apart([grads[index] for index in buffer.positions])
            elif buffer.log:
                buffer.log.scan(again)
        index = finite.first_broken(grads) if any(map(finite.may_be_broken, totals)) else None
        if index is None:
            return Look(None, length)
        return Look(finite.Origin(step + 1, self._lockstep.rank, self._name(params[index])), length)
