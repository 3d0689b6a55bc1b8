"""`keep_best`: saves the model whenever a metric is at its best, and attaches it to the run."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from hvdrl.base.messages import warn
from hvdrl.base.state import JobState
from hvdrl.errors import UnsupportedError
from hvdrl.report.run import Run

_LISTED = 20


class Best:
    """On rank 0, which waits for nobody."""

    def __init__(
        self,
        state: JobState,
        run: Run,
        modules: Callable[[], dict[str, Any]],
        alone: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Where no adapter knows how to save the model, `modules` finds those of the running code, by name."""
        self._state, self._run, self._modules, self._alone = state, run, modules, alone
        self._names: dict[str, None] = {}

    def require_honoured(self) -> None:
        if self._state.options.keep_best and not self._state.options.tracking:
            raise UnsupportedError(
                "keep_best attaches the model to the MLflow run, so it needs tracking. Turn that on."
            )

    def watch(self, name: str, value: float, step: int) -> None:
        if not (option := self._state.options.keep_best):
            return
        self._names[name] = None
        direction, _, metric = option.partition(":")
        sign, training = 1 if direction == "max" else -1, self._run.training
        if name != metric or not math.isfinite(value) or sign * value <= training.best:
            return
        training.best, model = sign * value, training.model
        best = {"metric": option, "sign": sign, "value": value, "step": step}
        with self._alone():
            if model and (save := model.save) and (found := model.reference()) is not None:
                self._run.artifact(f"best_model{model.suffix}", lambda path: save(found, path), best)
            elif states := {path: module.state_dict() for path, module in self._modules().items()}:
                self._run.artifact("best_model.pt", lambda path: torch.save(states, path), best)
            else:
                warn(f"keep_best finds no module to save where {name!r} is logged. Log it beside the model.")

    def warn_if_unused(self) -> None:
        option = self._state.options.keep_best
        if option and self._names and (metric := option.partition(":")[2]) not in self._names:
            known = [name for name in self._names if not name.startswith("system/")][:_LISTED]
            warn(
                f"keep_best has kept nothing, since {metric!r} was never logged. The metrics are: {', '.join(known)}."
            )
