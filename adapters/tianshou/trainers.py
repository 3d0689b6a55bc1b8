"""A trainer decides by its collectors' statistics, so every rank is given the same ones."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tianshou.algorithm import NPG, PSRL
from tianshou.algorithm.algorithm_base import Algorithm, OnPolicyAlgorithm
from tianshou.algorithm.multiagent.marl import MARLDispatcher
from tianshou.data import Batch, SequenceSummaryStats
from tianshou.trainer import OfflineTrainer, OnlineTrainer, OnPolicyTrainer, Trainer

import hvdrl
from hvdrl.adapter import Patches, Session
from hvdrl.adapters.tianshou import pacing, resuming
from hvdrl.adapters.tianshou.data import own_episodes

_POOL_EVERY = 500  # Environment steps.


class Trainers:
    """Follows each trainer's run and each update."""

    def __init__(self, patches: Patches) -> None:
        self._on_policy_update = False
        patches.wrap(Algorithm, "_update", self._update)
        patches.wrap(Trainer, "reset", _start)
        patches.wrap(Trainer, "run", self._run)
        patches.wrap(Trainer, "_collect_test_episodes", _test)
        patches.wrap(Trainer, "_should_stop_training_early", _stop_together)
        patches.wrap(OnlineTrainer, "_collect_training_data", _collect)
        patches.wrap(OfflineTrainer, "__init__", _shard)
        if hvdrl.size() > 1:
            patches.wrap(Batch, "split", self._split)
            patches.wrap(MARLDispatcher, "dispatch_update_with_batch", _update_common_agents)

    def _run(self, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = Session.current()
        with (
            session.model.training_call(),
            session.work.sooner(isinstance(trainer, OnPolicyTrainer)) as sooner,
        ):
            _describe(trainer)
            if sooner.factor > 1:
                pacing.scale(sooner, trainer)
            with resuming.resumable(trainer):
                result = original(trainer, *args, **kwargs)
            session.model.check()
        session.record.log_file("model.pt", partial(_save, trainer.algorithm))
        return result

    def _update(
        self,
        original: Callable[..., Any],
        algorithm: Any,
        sample_size: int | None,
        buffer: Any,
        **kwargs: Any,
    ) -> Any:
        session = Session.current()
        _require_supported(algorithm)
        if sample_size:
            sample_size = session.work.batch_size(sample_size)
        session.record.count_samples(sample_size or (0 if buffer is None else len(buffer)))
        self._on_policy_update = isinstance(algorithm, OnPolicyAlgorithm)
        try:
            return original(algorithm, sample_size, buffer, **kwargs)
        finally:
            self._on_policy_update = False

    def _split(
        self,
        original: Callable[..., Any],
        batch: Any,
        size: int,
        shuffle: bool = True,
        merge_last: bool = False,
    ) -> Iterator[Any]:
        """Each minibatch is a step. Where rollouts differ in length, all take as many as the shortest."""
        if self._on_policy_update and shuffle:
            whole, rest = divmod(len(batch), len(batch) if size == -1 else size)
            own = max(1, whole + (rest > 0 and not merge_last))
            fewest = min(Session.current().group.gather("divide a rollout", own).values())
            if fewest < own:
                return (batch[part] for part in np.array_split(np.random.permutation(len(batch)), fewest))
        return original(batch, size, shuffle, merge_last)


def _update_common_agents(
    original: Callable[..., Any], dispatcher: Any, /, batch: Any, *a: Any, **k: Any
) -> Any:
    """Tianshou skips an agent that has no sample in the batch. All ranks do, if any has none."""
    own = {agent for agent in dispatcher.algorithms if len(batch[agent].get_keys())}
    common = set.intersection(*Session.current().group.gather("find the agents with samples", own).values())
    for agent in own - common:
        batch[agent] = Batch()
    return original(dispatcher, batch, *a, **k)


def _require_supported(algorithm: Any) -> None:
    while hasattr(algorithm, "wrapped_algorithm"):
        algorithm = algorithm.wrapped_algorithm
    if isinstance(algorithm, (NPG, PSRL)) and Session.current().distributed:
        raise hvdrl.UnsupportedError(
            f"{type(algorithm).__name__} changes its policy without an optimizer, so each rank would train its "
            "own. Run it in one process, or use PPO."
        )


def _start(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    session, algorithm, params = Session.current(), trainer.algorithm, trainer.params
    _require_supported(algorithm)
    name = type(algorithm).__name__
    _describe(trainer)
    session.work.cannot_scale("a Tianshou trainer that is not started by run()")
    if isinstance(trainer, OnPolicyTrainer) and (
        size := params.batch_size or params.collection_step_num_env_steps
    ):
        session.work.whole_batch(size, name)
    if isinstance(trainer, OnlineTrainer):
        session.model.attach({name: algorithm, "training_collector": params.training_collector})
        own = session.work.env_steps(params.epoch_num_steps)
        if own != params.epoch_num_steps and not isinstance(params.epoch_num_steps, _Share):
            trainer.params = dataclasses.replace(params, epoch_num_steps=_Share(own))
    else:
        session.model.attach({name: algorithm})
    original(trainer, *args, **kwargs)


def _describe(trainer: Any) -> None:
    """The run keeps the first values that it hears, which are the configured ones."""
    session, running = Session.current(), weakref.ref(trainer)
    session.record.record_as(trainer.algorithm, lambda _: getattr(running(), "_env_step", 0), _save, ".pt")
    settings = {
        key: value for key, value in vars(trainer.params).items() if isinstance(value, (int, float, str))
    }
    session.record.log_params({"tianshou": {"type": type(trainer.algorithm).__name__, **settings}})


def _save(algorithm: Any, path: str) -> None:
    torch.save(algorithm.state_dict(), path)


class _Share(int):
    """Marks a number of steps that has been divided already, for a trainer that runs again."""


def _shard(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if Session.current().distributed:
        trainer._buffer = own_episodes(trainer._buffer)


def _collect(original: Callable[..., Any], trainer: Any) -> Any:
    session, stats = Session.current(), original(trainer)
    session.record.count_env_steps(stats.n_collected_steps)
    for episode_return, length in zip(stats.returns, stats.lens, strict=True):
        session.record.count_episode(np.mean(episode_return), length)
    _pool(stats)
    if trainer._env_step % _POOL_EVERY + stats.n_collected_steps >= _POOL_EVERY:
        session.model.pool()
    return stats


def _test(original: Callable[..., Any], trainer: Any) -> Any:
    """Every rank plays the test episodes, and the score is that of them all."""
    session = Session.current()
    session.model.check()
    stats = original(trainer)
    _pool(stats)
    session.record.log_metrics({"hvdrl/test_return": stats.returns_stat.mean}, trainer._env_step)
    return stats


def _pool(stats: Any) -> None:
    """The episodes become those of all ranks. The steps become the mean, which sets the number of updates."""
    group = Session.current().group
    if group.size == 1:
        return
    ranks = group.gather(
        "pool what was collected", (stats.n_collected_steps, stats.returns, stats.lens)
    ).values()
    stats.n_collected_steps = sum(steps for steps, _, _ in ranks) // len(ranks)
    if played := [(returns, lens) for _, returns, lens in ranks if len(lens)]:
        stats.returns, stats.lens = map(np.concatenate, zip(*played, strict=True))
        stats.n_collected_episodes = len(stats.lens)
        stats.returns_stat, stats.lens_stat = map(
            SequenceSummaryStats.from_sequence, (stats.returns, stats.lens)
        )


def _stop_together(original: Callable[..., bool], trainer: Any, **kwargs: Any) -> bool:
    return Session.current().group.any("ask stop_fn", original(trainer, **kwargs))
