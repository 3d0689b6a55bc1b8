"""`Sooner`: how an adapter shares out the steps of one of its library's trainings."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hvdrl.base.patches import Patches
from hvdrl.data import pace
from hvdrl.data.axis import Axis
from hvdrl.data.pace import Pace, Rates
from hvdrl.errors import UnsupportedError
from hvdrl.intercept import schedulers

_held_at_first: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


class Sooner:
    """Get it from `Session.sooner()`. While it is open, every optimizer's learning rate is scaled.

    Each value that it changes goes into the start summary and the run. If `factor` is 1, it changes none. Under
    `batch="split"` it shares out only the environments' steps, and leaves rates and targets alone.
    """

    def __init__(self, own: Pace, rates: Rates, divides: int = 1) -> None:
        self.retunes = own.factor > 1
        """Whether there are fewer updates too, as under `sooner`."""
        self.factor = max(own.factor, divides)
        """How many of the script's steps one step stands for."""
        self._pace = own
        self._rates = rates if self.retunes else None
        self._outer: Rates | None = None
        self._changed: list[tuple[Any, str, Any]] = []
        self._patches = Patches()

    def __enter__(self) -> "Sooner":
        self._outer, self._pace.rates = self._pace.rates, self._rates
        return self

    def __exit__(self, *error: object) -> None:
        if self._pace.rates is self._rates:
            self._pace.rates = self._outer
        self._patches.undo()
        self._swap()

    @property
    def by_script(self) -> bool:
        """Whether the script scales some values itself, and so can be trusted with those that hvdrl cannot."""
        return self._pace.by_script

    def show(self, name: str, before: float, after: float, remark: str = "") -> None:
        """Report a value that the adapter has scaled in its own way."""
        if before != after and self.retunes:
            self._pace.report(name, before, after, remark)

    @property
    def rate_factor(self) -> float:
        """By how much the learning rates are higher than configured, once they have risen."""
        return self._rates.factor if self._rates else 1.0

    def used(self, batch_size: int) -> dict[str, float]:
        """What a training with this configured batch really used, for the settings that the library saves."""
        return {"ranks": self.factor, "batch_size": self.factor * batch_size, "rate_factor": self.rate_factor}

    def refuse(self, what: str, fix: str) -> None:
        """Raise for something that cannot be scaled, unless nothing is being scaled."""
        if self.factor > 1:
            option = "sooner cannot scale" if self.retunes else "batch='split' cannot divide"
            raise UnsupportedError(f"{option} {what}. {fix}, or leave the option out.")

    def count(self, name: str, configured: Any) -> Any:
        """This rank's share of a number of steps, rounded up."""
        if self.factor == 1 or self._pace.is_scaled(configured):
            return configured
        self.show(name, configured, own := pace.count(configured, self.factor))
        return own

    def require_whole(self, name: str, configured: Any) -> None:
        """For a length that has to be in the script's own steps, since the adapter counts in those."""
        if self.factor > 1 and self._pace.is_scaled(configured):
            self.refuse(f"{name} a second time", f"Pass {name} without hvdrl.scale_count()")

    def epoch(self, name: str, configured: int) -> Axis:
        """Shorten each epoch, so that the training keeps as many."""
        self.require_whole(name, configured)
        if configured < self.factor:
            self.refuse(f"{name}={configured} on {self.factor} ranks", f"Raise it to {self.factor} or more")
        return Axis(configured, self.count(name, configured))

    def tau(self, name: str, configured: float) -> float:
        """The share by which a target moves in one update."""
        own = configured if self._pace.is_scaled(configured) else pace.tau(configured, self.factor)
        self.show(name, configured, own)
        return own

    def target(self, interval: int, tau: float) -> tuple[int, float]:
        """For a target that moves by `tau` every `interval` updates. The caller shows the result."""
        if self._pace.is_scaled(interval) or self._pace.is_scaled(tau):
            return interval, tau
        return pace.target(interval, tau, self.factor)

    def rollout(self, steps: int, least: int) -> int:
        """By how much to shorten an on-policy rollout of that many steps, of which `least` fill a minibatch."""
        return 1 if self._pace.is_scaled(steps) else pace.rollout(steps, least, self.factor)

    def shrink(self, name: str, buffer: object, room: int, held: Sequence[int]) -> int:
        """The new room in each part of a replay buffer, whose parts have `room` now and have `held` so many samples.

        What the buffer held before its first training keeps its room. A full one stays as it is.
        """
        if self.factor == 1 or self._pace.is_scaled(room) or max(held) >= room:
            return room
        configured, given = _held_at_first.setdefault(buffer, (room * len(held), sum(held)))
        own = max(sum(held), given + pace.count(configured - given, self.factor))
        self.show(name, configured, own, f", with the {given} that it held at first" if given else "")
        return min(room, max(pace.count(own, len(held)), max(held) + 1))

    def set(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute until the training ends."""
        if self.factor > 1:
            self._changed.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)

    def repeat_schedulers(self, times: Callable[[], int]) -> None:
        """Until the training ends, a torch scheduler's `step()` moves it on by `times()` steps."""
        if self.retunes:
            schedulers.repeat_steps(self._patches, times)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Inside, all is as configured. Save a model here, or it would be scaled twice when it trains again."""
        self._swap()
        self._pace.rates = self._outer
        try:
            with self._patches.paused():
                yield
        finally:
            self._swap()
        self._pace.rates = self._rates

    def _swap(self) -> None:
        swapped = []
        for owner, name, value in reversed(self._changed):
            swapped.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        self._changed = swapped
