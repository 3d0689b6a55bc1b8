"""`sooner`: each epoch is shorter, and the script's functions are told the steps of all ranks."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.trainer import OffPolicyTrainer, OnPolicyTrainer

from hvdrl.adapter import Axis, Sooner


def scale(sooner: Sooner, trainer: Any) -> None:
    """Before the trainer runs."""
    params = trainer.params
    axis = updates = sooner.epoch("epoch_num_steps", params.epoch_num_steps)
    own: dict[str, Any] = {"epoch_num_steps": axis.own}
    if isinstance(trainer, OnPolicyTrainer) and (whole := params.collection_step_num_env_steps):
        envs = params.training_collector.env_num
        shared = sooner.rollout(whole // envs, -(-(params.batch_size or 0) // envs))
        steps = own["collection_step_num_env_steps"] = (
            -(-whole // shared // envs) * envs if shared > 1 else whole
        )
        sooner.show("collection_step_num_env_steps", whole, steps)
        updates = Axis(-(-axis.whole // whole), -(-axis.own // steps))
    elif isinstance(trainer, OffPolicyTrainer):
        _scale_buffer(sooner, params.training_collector)
    for name in ("training_fn", "test_fn"):
        if function := getattr(params, name):
            own[name] = _with_whole_steps(function, axis)
    sooner.set(trainer, "params", dataclasses.replace(params, **own))
    for algorithm in trainer.algorithm.modules():
        if isinstance(algorithm, Algorithm):
            _scale_targets(sooner, algorithm)
    each = isinstance(trainer, OnPolicyTrainer)
    sooner.repeat_schedulers(
        lambda: len(updates.passed(trainer._current_update_step)) if each else sooner.factor
    )


def _with_whole_steps(function: Callable[[int, Any], None], axis: Axis) -> Callable[[int, Any], None]:
    return lambda epoch, step: function(epoch, step and axis.to_whole(step))


def _scale_targets(sooner: Sooner, algorithm: Any) -> None:
    if hasattr(algorithm, "tau"):
        sooner.set(algorithm, "tau", sooner.tau("tau", algorithm.tau))
    for name in filter(vars(algorithm).__contains__, ("target_update_freq", "_freq")):
        sooner.set(algorithm, name, sooner.count("target_update_freq", getattr(algorithm, name)))


def _scale_buffer(sooner: Sooner, collector: Any) -> None:
    """Each environment's part stays at the smaller size. What the script has collected to warm up keeps its room."""
    buffer = collector.buffer
    parts = list(getattr(buffer, "buffers", [buffer]))
    own = sooner.shrink("replay capacity", buffer, parts[0].maxsize, list(map(len, parts)))
    if own < parts[0].maxsize and getattr(collector, "_on_episode_done_hook", None):
        sooner.refuse("the buffer of a collector that has an on_episode_done_hook", "Remove the hook")
    for part in parts:
        part.maxsize = min(part.maxsize, own)
