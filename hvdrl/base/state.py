"""The few facts about a job that several of its parts need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdrl.options import Options


@dataclass
class JobState:
    """Parts share this record, so that none of them has to know the job."""

    options: Options
    """A `distribute` inside the job may replace them until the first step."""
    size: int = 1
    suspended: bool = False
    """Whether this rank runs plain PyTorch for now: under `main_only`, in a forked child, or after the job."""
    training: bool = False
    """Whether the ranks have started to draw their own random numbers."""
    steps: int = 0
    """How many optimizer steps this rank has taken."""
    samples: int = 0
    """How many samples it has trained on, where an adapter or a loader counts them."""
    turns: int = 0
    """How many updates it has made, where an update steps each optimizer at most once."""
    collects: bool = False
    """Whether the training began with the use of an environment, so that its data is experience."""
    weight: float | None = None
    """What this rank's samples count for in a step, while the ranks' numbers of them differ. The mean is 1."""
    rows: int = 0
    """How many samples this rank has of the batch that is divided now. It is 0 while none is."""
    note: Callable[[str, str], None] = lambda topic, text: None
    """Adds a line to the start summary."""
    on_next_step: Callable[[Any], None] | None = None
    """Called once, with the optimizer."""
    _in_turn: set[int] = field(default_factory=set)

    def count_step(self, optimizer: Any) -> None:
        params = optimizer.param_groups[0]["params"]
        key = id(params[0] if params else optimizer)
        if key in self._in_turn or not self._in_turn:
            self.turns += 1
            self._in_turn.clear()
        self._in_turn.add(key)
        self.steps += 1
        if callback := self.on_next_step:
            self.on_next_step = None
            callback(optimizer)

    @property
    def distributed(self) -> bool:
        """Whether other ranks are running this code too."""
        return self.size > 1 and not self.suspended

    @property
    def on_the_side(self) -> bool:
        """Whether this is one rank's private work, and so no part of the job's training."""
        return self.size > 1 and self.suspended
