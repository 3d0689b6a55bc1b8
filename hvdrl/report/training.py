"""What a run knows of one training: its names, the axis of its curves, and its best model."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdrl.report.names import Keys


class Model(NamedTuple):
    """An adapter's account of what is being trained. The functions take the model, which is not kept alive."""

    reference: "weakref.ref[Any]"
    name: str
    step: Callable[[Any], int] | None
    save: Callable[[Any, str], object] | None
    suffix: str


@dataclass(eq=False)
class Training:
    """A job with several has a child run for each."""

    first_turn: int = 0
    model: Model | None = None
    number: int | None = None
    """Its place among the children, once it has recorded something."""
    params: dict[str, str] = field(default_factory=dict)
    metric_keys: Keys = field(default_factory=Keys)
    param_keys: Keys = field(default_factory=Keys)
    next_steps: Counter[str] = field(default_factory=Counter)
    shifts: dict[str, int] = field(default_factory=dict)
    """What is added to the steps of each curve that has started over."""
    claimed: set[str] = field(default_factory=set)
    """The metrics that the script sends to MLflow by itself."""
    logged_step: int | None = None
    by_turns: bool = False
    best: float = -math.inf
    """With the sign that makes more better."""
    best_path: Path | None = None
    total_steps: int = 0
    """Of all ranks' environments."""
    total_episodes: int = 0
    samples_seen: int = 0
    origin: int = 0
    """Where on the curves the library's count of steps last started over."""
    _count: int | None = None
    _has_risen: bool = False
    _stretches: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each curve, its first step since it started over, and the optimizer steps at its latest point."""

    @property
    def name(self) -> str:
        return self.model.name if self.model else "training"

    def follow_count(self) -> bool:
        """Read the library's count of steps. Returns whether it has started over, as in a second `learn`."""
        if not (self.model and self.model.step) or (model := self.model.reference()) is None:
            return False
        now = int(self.model.step(model))
        before, self._count = now if self._count is None else self._count, now
        anew = self._has_risen and now < before  # A model that was loaded has no curves yet to go on with.
        self._has_risen = now > before or (self._has_risen and not anew)
        self.origin += before * anew
        return anew

    def place(self, name: str, step: int, updates: int) -> tuple[int, bool]:
        """Where a point goes, and whether its curve starts over with it, and so goes on from its last point.

        It does if it returns to its first step, or goes far back after more training. Other points are merely late.
        """
        if step == self._count and self.origin > self.shifts.get(name, 0):
            self.shifts[name] = self.origin
            self._stretches.pop(name, None)
        shift = self.shifts.get(name, 0)
        first, trained_at = self._stretches.get(name, (None, updates))
        last = self.next_steps[name] - 1 - shift
        far_back = updates != trained_at and step <= max(first or 0, last / 2)
        if anew := name in self.next_steps and step < last and (step == first or far_back):
            shift = self.shifts[name] = shift + last + max(0, 1 - step)
        self._stretches[name] = step if anew or first is None else first, updates
        return step + shift, anew

    def step(self, turns: int) -> int:
        """Where hvdrl's own curves are now: at the library's step, else at the script's, else at a count of updates."""
        if self._count is not None:
            self.logged_step = self.origin + self._count
        elif self.logged_step is None or self.by_turns:
            self.by_turns = True  # A curve cannot change its axis.
            return turns - self.first_turn
        return self.logged_step
