"""Finds ranks that compute the very same gradients, and so train on the same samples."""

import math
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Any

from torch import Tensor

from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.host import cuda

_RUN = 8  # Steps in a row. One optimizer of several may well get the same gradient everywhere.
_RESTARTS = 3
_REMEMBERED, _ON_GPU = 4096, 16
_ADVICE = (
    "so they seem to train on the same samples and more ranks add nothing. Give each its part with hvdrl.shard(), "
    "add hvdrl.rank() to the seed that draws the samples, or put the loop inside `with hvdrl.training():`."
)


class Sameness:
    """Keeps the sum of each step's own gradients, which the search for NaN has computed anyway."""

    def __init__(self, group: Group, state: JobState, say: Callable[[str], None], automatic: bool) -> None:
        self._group = group
        self._state = state
        self._say = say
        self._automatic = automatic
        self._watching = self._wants_losses = True
        self._totals: deque[tuple[int, Any]] = deque(maxlen=_REMEMBERED)
        self._losses: deque[Tensor] = deque(maxlen=_RUN)
        self._restarts: set[int] = set()
        self._same_restarts = self._run = 0

    def note_loss(self, loss: Any) -> None:
        """Different losses with equal gradients mean that the script has averaged those itself."""
        is_number = self._wants_losses and isinstance(loss, Tensor) and loss.numel() == 1
        if is_number and self._state.distributed and not cuda.is_capturing(loss.device):
            self._losses.append(loss.detach().clone())  # torch.compile frees or reuses its outputs' memory.

    def note_restart(self) -> None:
        """The samples of the coming step were drawn while the ranks were together."""
        self._restarts.add(self._state.steps)

    def note(self, own: list[Tensor], host_totals: list[complex]) -> None:
        """This rank's own gradients, before an average."""
        step = self._state.steps
        if not self._watching or (self._automatic and not self._state.training):
            return
        if self._totals and self._totals[-1][0] == step:
            return
        if host_totals:
            self._totals.append((step, sum(host_totals)))
        elif own and len(self._totals) < _ON_GPU:
            self._totals.append((step, own[-1].sum()))

    def compare(self) -> None:
        """A collective, of the steps since the last call."""
        totals = {step: complex(total) for step, total in self._totals}
        own = {step: total for step, total in totals.items() if 0 < abs(total) < math.inf}
        restarts, self._restarts = self._restarts, set()
        self._totals.clear()
        first, *others = self._group.gather("compare the gradients", (own, self._take_losses())).values()
        same = {
            step: all(found.get(step) == total for found, _ in others) for step, total in first[0].items()
        }
        if not others or not same:
            return
        self._wants_losses = False
        if all(same.values()) and any(losses != first[1] for _, losses in others):
            self._watching = False
        for step in sorted(restarts & same.keys()):
            self._same_restarts = self._same_restarts + 1 if same[step] else 0
        for equal, run in groupby(same, same.get):
            steps = list(run)
            self._run = self._run + len(steps) if equal else 0
            if self._run >= _RUN:
                self._report(
                    f"All ranks computed exactly the same gradients at step {steps[0] + 1} and on, {_ADVICE}"
                )
        if self._same_restarts >= _RESTARTS:
            self._report(
                f"Each time that training goes on, all ranks compute exactly the same gradient, {_ADVICE}"
            )

    def _take_losses(self) -> list[complex]:
        losses = [complex(loss) for loss in self._losses]
        self._losses.clear()
        return losses

    def _report(self, message: str) -> None:
        if self._watching:
            self._watching = False
            self._say(message)
