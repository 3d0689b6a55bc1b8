"""Finds where a plain script starts another training, as in a loop over seeds.

It takes two signs. Since the last step, the script has built as many optimizers, on new parameters, as the training
had. And it has seeded again, called a decorated function or begun a resumable loop, or else its records start over.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.state import JobState


class Sequence:
    """Times are counts of optimizer steps."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._known = WeakIdKeyDictionary()
        self._began = self._built_at = state.steps
        self._hinted_at = -1
        self._older = self._newer = 0
        self._entered = math.inf

    def built(self, optimizer: Optimizer) -> None:
        params = optimizer.param_groups[0]["params"]
        if not params or params[0] in self._known:
            return
        self._known[params[0]] = True
        if self._built_at != self._state.steps:
            self._older, self._newer, self._built_at = self._older + self._newer, 0, self._state.steps
        self._newer += 1

    def hint(self) -> None:
        self._hinted_at = self._state.steps

    @contextmanager
    def one_training(self) -> Iterator[None]:
        """A training may start with the block's first step, and no other starts inside."""
        outer = self._entered
        self._entered = min(outer, self._state.steps)
        try:
            yield
        finally:
            self._entered = outer

    def starts_another(self, repeats: bool = False) -> bool:
        """`repeats` says that a curve has started over, or that a param has a second value."""
        replaced = self._built_at > self._began and self._newer >= max(self._older, 1)
        if not replaced or not (repeats or self._hinted_at == self._built_at):
            return False
        if self._built_at > self._entered:
            return False
        self.restart()
        return True

    def restart(self) -> None:
        self._began, self._older = self._built_at, 0
