"""Where steps are shared out, a trainer counts those of all ranks, so its epochs, logs and functions keep theirs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.trainer import OffPolicyTrainer, OnlineTrainer, OnPolicyTrainer

from hvdrl.adapter import Axis, Session, Sooner

_RATIO = "update_step_num_gradient_steps_per_sample"
Counter = Callable[[int], int]
"""Takes the steps that all ranks have just collected, and gives those that count."""


def retune(sooner: Sooner, trainer: Any, updating: Callable[[], bool]) -> Counter:
    """For `sooner`, before the trainer runs. Only a scheduler that steps while `updating` counts updates."""
    params, own = trainer.params, dict[str, Any]()
    axis = updates = sooner.epoch("epoch_num_steps", params.epoch_num_steps)
    if isinstance(trainer, OnPolicyTrainer) and (whole := params.collection_step_num_env_steps):
        envs = params.training_collector.env_num
        shared = sooner.rollout(whole // envs, -(-(params.batch_size or 0) // envs))
        steps = own["collection_step_num_env_steps"] = (
            -(-whole // shared // envs) * envs if shared > 1 else whole
        )
        sooner.show("collection_step_num_env_steps", whole, steps)
        updates = Axis(-(-axis.whole // whole), -(-axis.own // steps))
    elif isinstance(trainer, OffPolicyTrainer):
        own[_RATIO] = getattr(params, _RATIO) / sooner.factor
        _scale_buffer(sooner, params.training_collector)
    elif not isinstance(trainer, OnlineTrainer):
        own["epoch_num_steps"] = axis.own
        if function := params.test_fn:
            own["test_fn"] = lambda epoch, step: function(epoch, step and axis.to_whole(step))
    sooner.set(trainer, "params", dataclasses.replace(params, **own))
    for algorithm in trainer.algorithm.modules():
        if isinstance(algorithm, Algorithm):
            _scale_targets(sooner, algorithm)

    def times() -> int:
        each = isinstance(trainer, OnPolicyTrainer)
        return (
            1
            if not updating()
            else len(updates.passed(trainer._current_update_step))
            if each
            else sooner.factor
        )

    sooner.repeat_schedulers(times)
    return int


def divide_envs(sooner: Sooner, trainer: Any) -> range:
    """For `batch="split"`. Returns this rank's environments, each of which takes as many steps as in one process."""
    params, session = trainer.params, Session.current()
    rows = session.work.part(envs := params.training_collector.env_num)
    if steps := params.collection_step_num_env_steps:
        own = {"collection_step_num_env_steps": math.ceil(steps / envs) * len(rows)}
    else:
        own = {"collection_step_num_episodes": session.work.share(params.collection_step_num_episodes)}
    sooner.set(trainer, "params", dataclasses.replace(params, **own))
    session.record.note("split", f"each rank steps its share of the {envs} environments")
    return rows


def divide_steps(sooner: Sooner, trainer: Any, why: str) -> Counter:
    """Likewise, where a rank steps all of the script's environments, for its share of each collection."""
    params, session, epoch = trainer.params, Session.current(), 0
    envs, is_on_policy = params.training_collector.env_num, isinstance(trainer, OnPolicyTrainer)
    name = (
        "collection_step_num_env_steps"
        if params.collection_step_num_env_steps
        else "collection_step_num_episodes"
    )
    unit = envs if params.collection_step_num_env_steps else 1
    turns = math.ceil(getattr(params, name) / unit)
    if is_on_policy and turns < sooner.factor:
        sooner.refuse(
            f"{name}={getattr(params, name)} of {envs} environments", "Collect more, or use fewer ranks"
        )
    cycle = turns if is_on_policy else math.lcm(turns, sooner.factor)
    own: dict[str, Any] = {name: session.work.share(cycle) * unit}
    session.record.note("split", f"each rank collects its share of {name}={cycle * unit}, since {why}")
    if not is_on_policy:
        _scale_buffer(sooner, params.training_collector)
    if not is_on_policy and params.collection_step_num_env_steps:
        steps = turns * unit
        own[_RATIO], epoch = (
            round(getattr(params, _RATIO) * steps) / steps,
            -(-params.epoch_num_steps // steps) * steps,
        )
    sooner.set(trainer, "params", dataclasses.replace(params, **own))
    return lambda collected: min(collected, epoch - trainer._env_step % epoch) if epoch else collected


def _scale_targets(sooner: Sooner, algorithm: Any) -> None:
    if hasattr(algorithm, "tau"):
        sooner.set(algorithm, "tau", sooner.tau("tau", algorithm.tau))
    for name in filter(vars(algorithm).__contains__, ("target_update_freq", "_freq", "freq")):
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
