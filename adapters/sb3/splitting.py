"""`batch="split"`: each rank collects its share of a rollout, and computes its share of each minibatch."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq

from hvdrl.adapter import Axis, Patches, Session, Sooner
from hvdrl.adapters.sb3 import pacing, shares

_EPSILON = 1e-8  # Of the advantages' deviation, in the library.


class Division:
    """How one call of `learn` is divided. Its counters, schedules and callbacks go by the steps of all ranks."""

    def __init__(self, sooner: Sooner, model: Any, given: dict[str, Any], stack: ExitStack) -> None:
        self.others = 0
        """How many of the model's environments other ranks step."""
        self.packing = shares.Packing(model)
        self._sooner, self._model, self._stack, self._session = sooner, model, stack, Session.current()
        self._axis = Axis(sooner.factor, 1)
        self._limit = math.inf
        self._times, self._trained_at = 1, 0
        self._normalises = getattr(model, "normalize_advantage", False)
        self._patches = Patches()
        stack.callback(self._patches.undo)
        self._patches.wrap(type(model), "train", self._train)
        if not isinstance(model, OnPolicyAlgorithm) and given.get("log_interval"):
            given["log_interval"] = max(1, round(given["log_interval"] / sooner.factor))

    def begin(self, total: int) -> None:
        """Once the environments have been reset."""
        model = self._model
        self._trained_at = model.num_timesteps
        if is_on_policy := isinstance(model, OnPolicyAlgorithm):
            if self._normalises:
                self._sooner.set(model, "normalize_advantage", False)
            self._patches.wrap(type(model.rollout_buffer), "get", self._minibatches)
        else:
            pacing.scale_buffer(self._sooner, model)
        if why := shares.why_whole(model, self._sooner.factor):
            text = f"{self._divide_rollout() if is_on_policy else self._divide_steps(total)}, since {why}"
        else:
            text = self._divide_envs()
        self._session.record.note("split", text)

    def times(self, step: int) -> int:
        """How many steps of one process this rank's step stands for. It is counted from 1 in each rollout."""
        model = self._model
        left = (self._limit - model.num_timesteps) / model.n_envs + 1
        self._times = int(min(len(self._axis.passed(step)), max(left, 0)))
        return self._times

    def _divide_envs(self) -> str:
        model, rows = self._model, self._session.work.part(self._model.n_envs)
        self._axis, self.others = Axis(), model.n_envs - len(rows)
        shares.keep(model, rows, self._sooner, self._stack)
        if isinstance(model, OnPolicyAlgorithm):
            self._sooner.set(model.rollout_buffer, "n_envs", len(rows))
        else:
            self._patches.wrap(type(model.replay_buffer), "add", self.packing.add)
        return f"each rank steps its share of the {model.n_envs} environments"

    def _divide_rollout(self) -> str:
        model, sooner, whole = self._model, self._sooner, self._model.n_steps
        if whole < sooner.factor:
            sooner.refuse(f"a rollout of {whole} steps", "Use more steps or environments, or fewer ranks")
        self._axis = Axis(whole, self._session.work.share(whole))
        sooner.set(model, "n_steps", self._axis.own)
        sooner.set(model.rollout_buffer, "buffer_size", self._axis.own)
        return f"each rank takes its share of a rollout's {whole} steps"

    def _minibatches(
        self, original: Callable[..., Any], buffer: Any, batch_size: int | None = None
    ) -> Iterator[Any]:
        if buffer is not self._model.rollout_buffer:
            yield from original(buffer, batch_size)
            return
        work = self._session.work
        if not buffer.generator_ready:
            next(original(buffer, 1))  # It flattens the arrays.
        order = np.random.permutation(buffer.buffer_size * buffer.n_envs)
        for rows in work.minibatches(order, batch_size or 1 << 62):  # type: ignore[arg-type]
            batch = work.samples(buffer._get_samples(rows))
            yield (
                batch._replace(advantages=work.normalised(batch.advantages, _EPSILON))
                if self._normalises
                else batch
            )

    def _divide_steps(self, total: int) -> str:
        """A rank steps all of the script's environments, for its share of the steps between updates."""
        model, sooner = self._model, self._sooner
        self._every, unit = model.train_freq
        text = "each rank plays its own episodes between updates"
        if unit.value == "step":
            cycle, stride = math.lcm(self._every, sooner.factor), self._every * model.n_envs
            self._limit = self._trained_at + math.ceil((total - self._trained_at) / stride) * stride
            sooner.set(model, "train_freq", TrainFreq(cycle // sooner.factor, unit))
            text = f"each rank takes {cycle // sooner.factor} of every {cycle} steps, and their updates follow together"
        self._patches.wrap(type(model), "_on_step", self._on_step)
        return text

    def _on_step(self, original: Callable[..., None], model: Any) -> None:
        for _ in range(self._times if model is self._model else 1):
            original(model)

    def _train(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        if model is not self._model:
            return original(model, *args, **kwargs)
        if "gradient_steps" in kwargs:
            kwargs["gradient_steps"] = self._updates(kwargs["gradient_steps"])
            kwargs["batch_size"] = self._session.work.batch_size(kwargs["batch_size"])
        with self._session.work.updating():
            original(model, *args, **kwargs)
        logged = model.logger.name_to_value
        own = {name: float(x) for name, x in logged.items() if name.startswith("train/") and _is_float(x)}
        logged.update(self._session.work.averaged(own))
        return None

    def _updates(self, own: int) -> int:
        """Those that one process has made in the steps since the last call."""
        model = self._model
        if self.others:
            return own if model.gradient_steps >= 0 else model.train_freq.frequency * model.n_envs
        if model.train_freq.unit.value != "step":
            return own * self._sooner.factor
        stride = self._every * model.n_envs
        cycle = model.train_freq.frequency * self._sooner.factor * model.n_envs
        start = model.num_timesteps - 1 - (model.num_timesteps - 1 - self._trained_at) % cycle
        due = sum(at > model.learning_starts for at in range(start + stride, model.num_timesteps + 1, stride))
        return due * (model.gradient_steps if model.gradient_steps >= 0 else stride)


def _is_float(value: Any) -> bool:
    return isinstance(value, (float, np.floating)) or (torch.is_tensor(value) and not value.ndim)
