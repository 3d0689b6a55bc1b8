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
from hvdrl.adapters.sb3 import pacing

_EPSILON = 1e-8  # Of the advantages' deviation, in the library.
_ROWS = {
    "DummyVecEnv": "envs buf_obs buf_dones buf_rews buf_infos",
    "SubprocVecEnv": "remotes",
    "VecFrameStack": "",
    "StackedObservations": "stacked_obs",
    "VecNormalize": "returns old_obs old_reward",
    "VecMonitor": "episode_returns episode_lengths",
    **dict.fromkeys(["VecTransposeImage", "VecCheckNan", "VecExtractDictObs"], ""),
}
"""For each part of a vector environment that hvdrl knows: the attributes that have a row for each environment."""


class Division:
    """How one call of `learn` is divided. Its counters, schedules and callbacks go by the steps of all ranks."""

    def __init__(self, sooner: Sooner, model: Any, given: dict[str, Any], stack: ExitStack) -> None:
        self.others = 0
        """How many of the model's environments other ranks step."""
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
        self._trained_at = self._model.num_timesteps
        if isinstance(self._model, OnPolicyAlgorithm):
            self._divide_rollout()
        else:
            self._divide_steps(total)

    def times(self, step: int) -> int:
        """How many steps of one process this rank's step stands for. It is counted from 1 in each rollout."""
        model = self._model
        left = (self._limit - model.num_timesteps) / model.n_envs + 1
        self._times = int(min(len(self._axis.passed(step)), max(left, 0)))
        return self._times

    def _divide_rollout(self) -> None:
        model, sooner, work = self._model, self._sooner, self._session.work
        buffer, parts = model.rollout_buffer, list(_parts(model.env))
        if self._normalises:
            sooner.set(model, "normalize_advantage", False)
        self._patches.wrap(type(buffer), "get", self._minibatches)
        if model.n_envs >= sooner.factor and all(map(_is_known, parts)):
            own, self._axis = work.share(model.n_envs), Axis()
            shares = self._session.group.gather("divide the environments", own)
            first = sum(count for rank, count in shares.items() if rank < self._session.rank)
            self._keep_rows(parts, slice(first, first + own))
            sooner.set(buffer, "n_envs", own)
            self.others = model.n_envs - own
            self._session.record.note(
                "split", f"each rank steps its share of the {model.n_envs} environments"
            )
            return
        if model.n_steps < sooner.factor:
            sooner.refuse(
                f"a rollout of {model.n_steps} steps", "Use more steps or environments, or fewer ranks"
            )
        self._axis = Axis(model.n_steps, work.share(model.n_steps))
        why = "the environments are too few" if model.n_envs < sooner.factor else "a wrapper is unknown"
        text = f"each rank takes its share of a rollout's {model.n_steps} steps, since {why}"
        self._session.record.note("split", text)
        sooner.set(model, "n_steps", self._axis.own)
        sooner.set(buffer, "buffer_size", self._axis.own)

    def _keep_rows(self, parts: list[Any], rows: slice) -> None:
        """The other environments stand still until `learn` returns."""
        places = [(self._model, name) for name in ("_last_obs", "_last_original_obs", "_last_episode_starts")]
        for part in parts:
            if "num_envs" in vars(part):
                self._sooner.set(part, "num_envs", rows.stop - rows.start)
            places += [
                (part, name)
                for name in (*_ROWS[type(part).__name__].split(), "reset_infos", "_seeds", "_options")
            ]
        for owner, name in places:
            if (whole := vars(owner).get(name)) is not None:
                self._stack.callback(_join, owner, name, whole, rows)
                setattr(owner, name, _cut(whole, rows))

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

    def _divide_steps(self, total: int) -> None:
        """A rank steps all of the script's environments, for its share of the steps between updates."""
        model, sooner = self._model, self._sooner
        self._every, unit = model.train_freq
        text = "each rank plays its own episodes between updates"
        if unit.value == "step":
            cycle, stride = math.lcm(self._every, sooner.factor), self._every * model.n_envs
            self._limit = self._trained_at + math.ceil((total - self._trained_at) / stride) * stride
            sooner.set(model, "train_freq", TrainFreq(cycle // sooner.factor, unit))
            text = f"each rank takes {cycle // sooner.factor} of every {cycle} steps, and their updates follow together"
        self._session.record.note("split", text)
        self._patches.wrap(type(model), "_on_step", self._on_step)
        pacing.scale_buffer(sooner, model)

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
        if model.train_freq.unit.value != "step":
            return own * self._sooner.factor
        stride = self._every * model.n_envs
        cycle = model.train_freq.frequency * self._sooner.factor * model.n_envs
        start = model.num_timesteps - 1 - (model.num_timesteps - 1 - self._trained_at) % cycle
        due = sum(at > model.learning_starts for at in range(start + stride, model.num_timesteps + 1, stride))
        return due * (model.gradient_steps if model.gradient_steps >= 0 else stride)


def _parts(envs: Any) -> Iterator[Any]:
    yield envs
    own = vars(envs)
    helpers = own.get("sub_stacked_observations", {}).values()
    for inner in (own.get("venv"), own.get("stacked_obs"), *helpers):
        if hasattr(inner, "observation_space"):
            yield from _parts(inner)


def _is_known(part: Any) -> bool:
    return type(part).__name__ in _ROWS and type(part).__module__.startswith("stable_baselines3.")


def _cut(value: Any, rows: slice) -> Any:
    if isinstance(value, dict):
        return type(value)((key, _cut(item, rows)) for key, item in value.items())
    return value[rows].copy() if isinstance(value, np.ndarray) else value[rows]


def _join(owner: Any, name: str, whole: Any, rows: slice) -> None:
    def joined(whole: Any, own: Any) -> Any:
        if isinstance(whole, dict):
            return type(whole)((key, joined(item, own[key])) for key, item in whole.items())
        if isinstance(whole, np.ndarray):
            return np.concatenate([whole[: rows.start], own, whole[rows.stop :]]) if len(whole) else own
        return type(whole)([*whole[: rows.start], *own, *whole[rows.stop :]])

    setattr(owner, name, joined(whole, getattr(owner, name)))


def _is_float(value: Any) -> bool:
    return isinstance(value, (float, np.floating)) or (torch.is_tensor(value) and not value.ndim)
