"""`learn`: every rank takes as many environment steps as the others, and the same decisions."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import hvdrl
from hvdrl.adapter import Attributes, Loop, Patches, Session
from hvdrl.adapters.sb3 import pacing, resuming, settings, shares
from hvdrl.adapters.sb3.rollouts import Cutting
from hvdrl.adapters.sb3.splitting import Division
from hvdrl.adapters.sb3.steering import Call, Steering, record_as

_USED = "retuned_by_sooner"
_WITHOUT_OPTIMIZER = {"TRPO", "ARS"}


class Learning:
    """Prepares each call of `learn`, and puts a `Steering` in front of its callback."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._patched: set[tuple[type, str]] = set()
        self._calls: list[Call] = []
        self._used: weakref.WeakKeyDictionary[Any, dict[str, float]] = weakref.WeakKeyDictionary()
        for kind in (OnPolicyAlgorithm, OffPolicyAlgorithm):
            patches.wrap(kind, "learn", self._learn)
        patches.when_imported(
            "sb3_contrib.ppo_mask.ppo_mask",
            lambda module: patches.wrap(module.MaskablePPO, "learn", self._learn),
        )
        patches.when_imported(
            "sb3_contrib.common.torch_layers",
            lambda module: patches.wrap(module.BatchRenorm, "forward", _with_whole_batch),
        )
        patches.wrap(BaseAlgorithm, "_update_learning_rate", self._log_rate)
        patches.wrap(BaseAlgorithm, "save", self._save)
        patches.wrap(BaseAlgorithm, "__init__", self._construct)
        patches.wrap(BaseAlgorithm, "_setup_learn", self._set_up)
        patches.wrap(BaseAlgorithm, "_update_info_buffer", _count_episodes)
        patches.wrap_everywhere(utils, "get_device", _own_gpu)
        patches.wrap_everywhere(utils, "should_collect_more_steps", _collect_until_all_are_done)

    def _construct(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        self._wrap_once(type(model), "_setup_model", _build)  # Each algorithm has its own.
        original(model, *args, **kwargs)

    def _learn(self, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        session, on_policy = Session.current(), isinstance(model, OnPolicyAlgorithm)
        arguments = inspect.signature(original).bind(model, *args, **kwargs)
        arguments.apply_defaults()
        record_as(model)
        try:
            with session.model.training_call(), session.disk.loop() as loop, ExitStack() as stack:
                call = Call(model, loop, stack.enter_context(session.work.sooner(on_policy, collects=True)))
                if call.sooner and call.sooner.retunes:
                    pacing.scale(call.sooner, model, arguments.arguments)
                elif call.sooner and call.sooner.factor > 1:
                    call = call._replace(division=Division(call.sooner, model, arguments.arguments, stack))
                if on_policy and (rollouts := session.work.rollouts()):
                    stack.callback((patches := Patches()).undo)
                    call = call._replace(cutting=Cutting(rollouts, model, patches))
                self._calls.append(call)
                stack.callback(self._calls.pop)
                return original(*arguments.args, **arguments.kwargs)
        finally:
            if Steering.calling:  # This was a training inside another's callback.
                Steering.calling.record()

    def _save(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for call in self._calls:
                if call.model is model and call.sooner:
                    stack.enter_context(call.sooner.undone())
            if used := self._used.get(model):
                vars(model)[_USED] = used
                stack.callback(vars(model).pop, _USED)
            original(model, *args, **kwargs)

    def _log_rate(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        """Under `sooner`, the log has the rate and the batch that are used, and a saved model says so."""
        original(model, *args, **kwargs)
        for call in (
            call for call in self._calls if call.model is model and call.sooner and call.sooner.retunes
        ):
            assert call.sooner is not None
            used = call.sooner.used(getattr(model, "batch_size", None) or model.n_steps * model.n_envs)
            rate = model.lr_schedule(model._current_progress_remaining) * call.sooner.rate_factor
            model.logger.record("train/learning_rate", rate)
            model.logger.record("train/batch_size", used["batch_size"])
            self._used[model] = used

    def _set_up(
        self,
        original: Callable[..., Any],
        model: Any,
        total_timesteps: int,
        callback: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, Any]:
        session, name = Session.current(), type(model).__name__
        if session.distributed and _WITHOUT_OPTIMIZER & {cls.__name__ for cls in type(model).__mro__}:
            raise hvdrl.UnsupportedError(
                f"{name} writes its policy's weights without an optimizer, so each rank would train its own. "
                "Run it in one process, or use PPO."
            )
        if isinstance(model, OnPolicyAlgorithm):
            size = getattr(model, "batch_size", None) or model.n_steps * model.n_envs
            if hasattr(model.rollout_buffer, "hidden_state_shape"):
                session.work.whole_batch(size, name, "whose sequences would be cut in other places")
            session.work.batch_size(size)
            if not session.work.splits:
                self._wrap_once(type(model.rollout_buffer), "get", _minibatches)
        elif getattr(model, "replay_buffer", None) is not None:
            session.work.batch_size(model.batch_size)
            self._wrap_once(type(model.replay_buffer), "sample", partial(_sample, type(model.replay_buffer)))
        session.model.attach({name: model}, settings.shared(model))
        total, steps = original(model, total_timesteps, callback, *args, **kwargs)
        if self._calls and self._calls[-1].model is model:
            call = self._calls[-1]
        else:  # A subclass has a `learn` of its own.
            call = Call(model, Loop())
            session.work.cannot_scale(f"{name}.learn")
            if session.work.splits:
                session.work.whole_batch(0, name, "which has a learn() of its own")
        with call.sooner.undone() if call.sooner else nullcontext():
            session.record.log_params({"sb3": settings.describe(model, total_timesteps)})
        if call.division:
            call.division.begin(total)
            call.loop.extras["packing"] = Attributes(call.division.packing, {"open": "open"})
        if call.loop.resized and session.options.splits:  # The environments are divided anew.
            call.loop.leaves = list(shares.parts(model.env))
        if call.loop.saves:
            self._wrap_once(type(model), "collect_rollouts", _collect)
        return total, Steering(call, steps, callback is not None, partial(self._restore, call, total))

    def _restore(self, call: Call, total: int, callbacks: list[Any]) -> None:
        model, loop = call.model, call.loop
        if loop.saves:
            has_replay = resuming.restore(loop, model, callbacks)
            if call.division and (loop.resized or not has_replay):
                call.division.packing.open = None
        if model.logger.dir and model.tensorboard_log:
            Session.current().record.note("logs", model.logger.dir)
        if loop.step and isinstance(model, OffPolicyAlgorithm):
            warm = loop.refilled_at(model.num_timesteps, max(model.learning_starts, model.batch_size))
            refilling = range(model.num_timesteps, min(total, warm))
            self._patches.wrap(type(model), "train", partial(_wait_for_buffer, weakref.ref(model), refilling))

    def _wrap_once(self, kind: type, name: str, wrapper: Callable[..., Any]) -> None:
        if (kind, name) not in self._patched:
            self._patched.add((kind, name))
            self._patches.wrap(kind, name, wrapper)


def _build(original: Callable[..., None], model: Any) -> None:
    """The training starts with `learn`. Until then the script may yet draw its settings or split its tasks."""
    with Session.current().model.building():
        original(model)


def _collect(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rollout draws its noise before it tells the callbacks, so a checkpoint has to come here."""
    for steering in (given for given in (*args, *kwargs.values()) if isinstance(given, Steering)):
        steering.before_rollout()
    return original(model, *args, **kwargs)


def _own_gpu(original: Callable[..., torch.device], /, *args: Any, **kwargs: Any) -> torch.device:
    """A script that was written for one GPU calls it "cuda" or "cuda:0"."""
    device = original(*args, **kwargs)
    return (
        torch.device(hvdrl.device())
        if device.type == "cuda" and not device.index and hvdrl.size() > 1
        else device
    )


def _wait_for_buffer(
    resumed: Callable[[], Any], steps: range, original: Callable[..., None], model: Any, /, *a: Any, **k: Any
) -> None:
    if model is not resumed() or model.num_timesteps not in steps:
        original(model, *a, **k)


def _sample(kind: type, original: Callable[..., Any], buffer: Any, batch_size: int, *a: Any, **k: Any) -> Any:
    if type(buffer) is kind:  # Not again for a subclass that calls `super()`.
        session = Session.current()
        session.record.count_samples(batch_size)
        return session.work.samples(original(buffer, batch_size, *a, **k))
    return original(buffer, batch_size, *a, **k)


def _minibatches(original: Callable[..., Any], buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return map(Session.current().work.samples, original(buffer, *args, **kwargs))


def _with_whole_batch(original: Callable[..., Any], layer: Any, x: torch.Tensor) -> Any:
    return Session.current().work.joined(original, layer, x) if layer.training else original(layer, x)


def _count_episodes(original: Callable[..., None], model: Any, infos: list[Any], dones: Any = None) -> None:
    original(model, infos, dones)
    for info in infos:
        if episode := info.get("episode"):
            Session.current().record.count_episode(episode["r"], episode["l"])


def _collect_until_all_are_done(original: Callable[..., bool], train_freq: Any, *a: Any, **k: Any) -> bool:
    """With `train_freq` in episodes, a rank whose own have ended steps on until every rank's have."""
    more = original(train_freq, *a, **k)
    if train_freq.unit.value == "step":
        return more
    return Session.current().group.any("finish an episode", more)
