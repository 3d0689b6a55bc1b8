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

    @property
    def name(self) -> str:
        return self.model.name if self.model else "training"

    def step(self, turns: int) -> int:
        """Where hvdrl's own curves are now: at the library's step, else at the script's, else at a count of updates."""
        if self.model and self.model.step and (model := self.model.reference()) is not None:
            self.logged_step = int(self.model.step(model))
        elif self.logged_step is None or self.by_turns:
            self.by_turns = True  # A curve cannot change its axis.
            return turns - self.first_turn
        return self.logged_step
