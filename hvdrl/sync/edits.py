"""Averages an optimizer's gradients when the script first reaches for one, so that an edit acts on the mean."""

import threading

from torch import Tensor

from hvdrl.base.frames import call_site
from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import Lockstep, digest
from hvdrl.sync.reducer import Reducer


class Edits:
    """A rank only offers that sum, since it may be the only one that looks, as for a log."""

    def __init__(self, lockstep: Lockstep, state: JobState, reducer: Reducer) -> None:
        self._lockstep = lockstep
        self._state = state
        self._reducer = reducer
        self._thread = self._step = self._passes = 0

    def before_backward(self) -> None:
        """Hooks that run inside it must not wait for another rank."""
        self._reducer.touches.unseen.clear()

    def after_backward(self) -> None:
        self._passes = 1 + self._passes * (self._step == self._state.steps)
        self._thread, self._step = threading.get_ident(), self._state.steps
        for found in self._reducer.sets:
            self._reducer.touches.unseen |= found.ids

    def reach(self, param: Tensor) -> None:
        """The script is about to read the gradient of a tensor."""
        reducer, touches = self._reducer, self._reducer.touches
        if self._thread != threading.get_ident() or not self._state.distributed:
            return
        own = next((found for found in reversed(reducer.sets) if id(param) in found.ids), None)
        if own is None:
            return
        touches.unseen -= own.ids
        known = {found.number: found for found in reducer.sets}
        for number in self._offer(own.number if own.has_news() else 0):
            reducer.average(known[number], f"edit gradient set {number}")
            known[
                number
            ].doubted = True  # The edit may go through `.data`, and may use this rank's own numbers.

    def _offer(self, number: int) -> list[int]:
        """Returns the sets to average. A rank that looks in the middle of an accumulation goes on alone."""
        line = digest(call_site(short=True))
        while len(rows := self._lockstep.offer("look at the gradients", (number, self._passes, line))) > 1:
            numbers, passes, lines = map(set, zip(*rows, strict=True))
            if len(passes) == 1 or len(lines) == 1:
                return sorted(numbers - {0})
            if self._passes < max(passes):
                break
        return []
