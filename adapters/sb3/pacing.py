"""`sooner`: `num_timesteps` counts the steps of all ranks, so that whatever follows it keeps its meaning."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CallbackList, StopTrainingOnMaxEpisodes
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq

from hvdrl.adapter import Sooner

_INTERVALS = ("eval_freq", "save_freq")


def scale(sooner: Sooner, model: Any, given: dict[str, Any]) -> None:
    """Before `learn`, whose arguments are `given`."""
    sooner.require_whole("total_timesteps", given["total_timesteps"])
    sooner.count("total_timesteps", given["total_timesteps"])
    if isinstance(model, OnPolicyAlgorithm):
        shared = _scale_rollout(sooner, model)
    else:
        shared = 1
        sooner.require_whole("learning_starts", model.learning_starts)
        sooner.count("learning_starts", model.learning_starts)
        _scale_targets(sooner, model)
        _scale_cycle(sooner, model)
        scale_buffer(sooner, model)
    if interval := given.get("log_interval"):
        given["log_interval"] = max(1, round(interval * shared / sooner.factor))
        sooner.show("log_interval", interval, given["log_interval"])


def _scale_rollout(sooner: Sooner, model: Any) -> int:
    whole, buffer = model.n_steps, model.rollout_buffer
    shared = sooner.rollout(whole, -(-getattr(model, "batch_size", 0) // model.n_envs))
    own = -(-whole // shared)
    if own * model.n_envs % getattr(model, "batch_size", own * model.n_envs) == 1:
        own += 1  # The advantages of a last minibatch of one cannot be normalised.
    own = own if shared > 1 else whole
    sooner.show("n_steps", whole, own)
    sooner.set(model, "n_steps", own)
    sooner.set(buffer, "buffer_size", own)
    if hasattr(buffer, "hidden_state_shape"):
        sooner.set(buffer, "hidden_state_shape", (own, *buffer.hidden_state_shape[1:]))
    return shared


def _scale_targets(sooner: Sooner, model: Any) -> None:
    if hasattr(model, "_n_calls"):  # DQN and its kind, which count the interval in environment steps.
        calls, tau = sooner.target(max(model.target_update_interval // model.n_envs, 1), model.tau)
        sooner.show("target_update_interval", model.target_update_interval, calls * model.n_envs)
        sooner.set(model, "target_update_interval", calls * model.n_envs)
        sooner.show("tau", model.tau, tau)
        sooner.set(model, "tau", tau)
    else:
        sooner.set(model, "tau", sooner.tau("tau", model.tau))
    for module in model.policy.modules():
        if hasattr(module, "warmup_steps"):  # CrossQ's batch renormalisation.
            sooner.set(module, "warmup_steps", sooner.count("renorm_warmup_steps", module.warmup_steps))


def _scale_cycle(sooner: Sooner, model: Any) -> None:
    """Updates come as often in the script's steps as their number allows, so that a target is renewed as often."""
    (every, unit), updates = model.train_freq, model.gradient_steps
    shared = math.gcd(sooner.factor, every, max(updates, 0))
    if shared > 1:
        sooner.show("train_freq", every, every // shared)
        sooner.set(model, "train_freq", TrainFreq(every // shared, unit))
        sooner.show("gradient_steps", updates, own := updates // shared if updates > 0 else updates)
        sooner.set(model, "gradient_steps", own)


def scale_buffer(sooner: Sooner, model: Any) -> None:
    """It stays at the smaller size, which is the rank's share of the script's. One that was loaded may have that."""
    buffer = model.replay_buffer
    if buffer is None or buffer.full:
        return
    room, configured = buffer.buffer_size, model.buffer_size // buffer.n_envs
    own = sooner.shrink("buffer_size", buffer, max(room, configured), [buffer.pos] * buffer.n_envs)
    if own < room:
        vars(buffer).update({name: cut(value, room, own) for name, value in vars(buffer).items()})
        buffer.buffer_size = own


def cut(value: Any, length: int, kept: int) -> Any:
    """The first rows of a buffer's array, or of each in a dictionary. Anything else stays as it is."""
    if isinstance(value, dict):
        return {key: cut(item, length, kept) for key, item in value.items()}
    return (
        value[:kept] if isinstance(value, np.ndarray) and value.ndim > 1 and len(value) == length else value
    )


class Callbacks:
    """Calls the script's callbacks for a step that stands for several.

    Each is called once for every one of them, so that its counts and intervals hold. One that has read the step's
    `locals` would then see its rewards several times, so it is called once from then on, with counters that jump.
    """

    def __init__(self, sooner: Sooner, model: Any, callback: Any) -> None:
        self._model = model
        self._callbacks = list(_unlisted(callback))
        for found in self._callbacks:
            for name in filter(vars(found).__contains__, _INTERVALS):
                sooner.require_whole(name, getattr(found, name))
                sooner.count(name, getattr(found, name))
            if isinstance(found, StopTrainingOnMaxEpisodes):
                sooner.set(
                    found, "_total_max_episodes", sooner.count("max_episodes", found._total_max_episodes)
                )

    def call(self, times: int) -> bool:
        """`num_timesteps` has counted the first of the steps, and ends at the last."""
        model, go_on = self._model, True
        passed = range(model.num_timesteps, model.num_timesteps + times * model.n_envs, model.n_envs)
        for callback in self._callbacks:
            if type(callback.locals) is not _Locals:
                callback.locals = _Locals(callback.locals)
        readers = [callback for callback in self._callbacks if callback.locals.read]
        others = [callback for callback in self._callbacks if not callback.locals.read]
        if not passed:
            model.num_timesteps -= model.n_envs
            return True
        for model.num_timesteps in passed:
            for callback in others:
                callback.n_calls += callback.locals.read
                go_on = (callback.locals.read or callback.on_step()) and go_on
            if not go_on:
                return False
        for callback in readers:
            model.num_timesteps = _Stride(passed)
            callback.n_calls = _Stride(range(callback.n_calls, callback.n_calls + times))
            try:
                go_on = callback.on_step() and go_on
            finally:
                model.num_timesteps = callback.num_timesteps = passed[-1]
                callback.n_calls = int(callback.n_calls)
        return bool(go_on)


class _Locals(dict[str, Any]):
    """A callback's `locals`, which note whether it looks at them."""

    read = False

    def __getitem__(self, name: str) -> Any:
        self.read = True
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read = True
        return super().get(name, default)

    def __contains__(self, name: object) -> bool:
        self.read = True
        return super().__contains__(name)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (self.copy(),)


class _Stride(int):
    """A counter that has passed several values at once. `count % n == 0` holds if it held for any of them."""

    _passed: range

    def __new__(cls, passed: range) -> "_Stride":
        stride = super().__new__(cls, passed[-1])
        stride._passed = passed
        return stride

    def __add__(self, more: Any) -> Any:
        passed = self._passed
        if type(more) is not int:
            return int(self) + more
        return _Stride(range(passed.start + more, passed.stop + more, passed.step))

    def __mod__(self, interval: Any) -> Any:
        return 0 if any(value % interval == 0 for value in self._passed) else int(self) % interval

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _unlisted(callback: Any) -> Iterator[Any]:
    if type(callback) is CallbackList:
        for child in callback.callbacks:
            yield from _unlisted(child)
    elif getattr(callback, "callback", True) is not None or type(callback).__name__ != "ConvertCallback":
        yield callback
