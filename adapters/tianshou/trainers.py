"""A trainer decides by its collectors' statistics, so every rank is given the same ones."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from tianshou.algorithm import GAIL, NPG, PSRL, TD3BC, DiscreteCRR
from tianshou.algorithm.algorithm_base import Algorithm, OnPolicyAlgorithm
from tianshou.algorithm.multiagent.marl import MARLDispatcher
from tianshou.data import BaseCollector, Batch, SequenceSummaryStats
from tianshou.trainer import OfflineTrainer, OnlineTrainer, OnPolicyTrainer, Trainer

import hvdrl
from hvdrl.adapter import Patches, Session, Sooner, user_frames
from hvdrl.adapters.tianshou import pacing, replay, resuming, shares
from hvdrl.adapters.tianshou.data import own_episodes

_EPSILON = 1e-8  # Of the advantages' deviation, in the library.
_POOL_EVERY = 500  # Environment steps.


class Trainers:
    """Follows each trainer's run and each update."""

    def __init__(self, patches: Patches) -> None:
        self._updating: Any = None
        self._collecting: Any = None
        self._counters: weakref.WeakKeyDictionary[Any, pacing.Counter] = weakref.WeakKeyDictionary()
        self._rows: dict[Any, range] = {}  # Of the environments, for each trainer that divides them.
        self._normalises = False
        patches.wrap(Algorithm, "_update", self._update)
        patches.wrap(Trainer, "reset", _start)
        patches.wrap(Trainer, "run", self._run)
        patches.wrap(Trainer, "_collect_test_episodes", _test)
        patches.wrap(Trainer, "_should_stop_training_early", _stop_together)
        patches.wrap(OnlineTrainer, "_collect_training_data", self._collect)
        patches.wrap(OfflineTrainer, "__init__", _shard)
        patches.wrap(Batch, "split", self._split)
        if hvdrl.size() > 1:
            patches.wrap(BaseCollector, "collect", self._share_out)
            patches.wrap(MARLDispatcher, "dispatch_update_with_batch", _update_common_agents)

    def _run(self, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = Session.current()
        with (
            session.model.training_call(),
            session.work.sooner(
                isinstance(trainer, OnPolicyTrainer), isinstance(trainer, OnlineTrainer)
            ) as sooner,
            ExitStack() as stack,
        ):
            _describe(trainer)
            if sooner.retunes:
                self._counters[trainer] = pacing.retune(sooner, trainer, lambda: self._updating is not None)
            elif sooner.factor > 1:
                self._counters[trainer] = self._divide(sooner, trainer, stack)
            try:
                with resuming.resumable(trainer):
                    result = original(trainer, *args, **kwargs)
            finally:
                self._counters.pop(trainer, None)
            session.model.check()
        session.record.log_file("model.pt", partial(_save, trainer.algorithm))
        return result

    def _divide(self, sooner: Sooner, trainer: Any, stack: ExitStack) -> pacing.Counter:
        collector, episodes = trainer.params.training_collector, trainer.params.collection_step_num_episodes
        why = "the episodes are too few" if 0 < (episodes or 0) < sooner.factor else ""
        if why := why or shares.why_whole(collector, sooner.factor):
            return pacing.divide_steps(sooner, trainer, why)
        rows = self._rows[trainer] = pacing.divide_envs(sooner, trainer)
        stack.callback(self._rows.pop, trainer)
        stack.enter_context(replay.only_parts(collector.buffer, len(rows)))
        return int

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
        if not isinstance(algorithm, OnPolicyAlgorithm):
            update = kwargs["update_with_batch_fn"]
            kwargs["update_with_batch_fn"] = partial(_with_samples, update, isinstance(algorithm, TD3BC))
        inner = getattr(algorithm, "wrapped_algorithm", algorithm)
        self._normalises = session.work.splits and getattr(inner, "advantage_normalization", False)
        outer, self._updating = self._updating, algorithm
        if self._normalises:
            inner.advantage_normalization = False
        try:
            with session.work.updating():
                stats = original(algorithm, sample_size, buffer, **kwargs)
        finally:
            self._updating = outer
            if self._normalises:
                inner.advantage_normalization = True
        return _averaged(stats) if session.work.splits else stats

    def _split(
        self,
        original: Callable[..., Any],
        batch: Any,
        size: int,
        shuffle: bool = True,
        merge_last: bool = False,
    ) -> Iterator[Any]:
        """Each minibatch is a step. Where rollouts differ in length, all take as many as the shortest."""
        if not (isinstance(self._updating, OnPolicyAlgorithm) and shuffle):
            return original(batch, size, shuffle, merge_last)
        session = Session.current()
        if session.work.splits:
            return self._divided(batch, size if size > 0 else 1 << 62, merge_last)
        whole, rest = divmod(len(batch), len(batch) if size == -1 else size)
        own = max(1, whole + (rest > 0 and not merge_last))
        fewest = min(session.group.gather("divide a rollout", own).values())
        if fewest < own:
            return (batch[part] for part in np.array_split(np.random.permutation(len(batch)), fewest))
        return map(session.work.samples, original(batch, size, shuffle, merge_last))

    def _divided(self, batch: Any, size: int, merge_last: bool) -> Iterator[Any]:
        work = Session.current().work
        for rows in work.minibatches(np.random.permutation(len(batch)), size, merge_last):  # type: ignore[arg-type]
            part = work.samples(batch[rows])
            if self._normalises:
                part.adv = work.normalised(part.adv, _EPSILON)
            yield part

    def _collect(self, original: Callable[..., Any], trainer: Any) -> Any:
        session, self._collecting = Session.current(), trainer
        try:
            stats = original(trainer)
        finally:
            self._collecting = None
        session.record.count_env_steps(stats.n_collected_steps)
        for episode_return, length in zip(stats.returns, stats.lens, strict=True):
            session.record.count_episode(np.mean(episode_return), length)
        _pool(stats, self._counters.get(trainer))
        if trainer._env_step % _POOL_EVERY + stats.n_collected_steps >= _POOL_EVERY:
            session.model.pool()
        return stats

    def _share_out(self, original: Callable[..., Any], collector: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The steps before a trainer runs are shared out too: the library's own, and random ones under a split."""
        if self._collecting in self._rows and collector is self._collecting.params.training_collector:
            return shares.collect(
                collector, self._rows[self._collecting], partial(original, collector, *args, **kwargs)
            )
        session = Session.current()
        is_librarys = str(next(user_frames()).f_globals.get("__name__")).startswith("tianshou.highlevel")
        is_shared = is_librarys or (session.work.splits and kwargs.get("random"))
        if is_shared and kwargs.get("n_step") and not self._counters:
            steps = session.work.sooner(collects=True).count("start_timesteps", kwargs["n_step"])
            kwargs["n_step"] = -(-steps // collector.env_num) * collector.env_num
        return original(collector, *args, **kwargs)


def _with_samples(update: Callable[..., Any], normalises: bool, batch: Any) -> Any:
    work = Session.current().work
    return work.joined(update, work.samples(batch)) if normalises else update(work.samples(batch))


def _averaged(stats: Any) -> Any:
    """Of a row of losses, as an on-policy update gives, the mean becomes that of the whole batches."""
    places = {name: (stats, name) for name, value in vars(stats).items() if isinstance(value, float)}
    places |= {
        name: (value, "mean")
        for name, value in vars(stats).items()
        if isinstance(value, SequenceSummaryStats)
    }
    for name, value in (
        Session.current().work.averaged({name: getattr(*at) for name, at in places.items()}).items()
    ):
        setattr(*places[name], value)
    return stats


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


def _why_whole(algorithm: Any) -> str:
    """Why its steps would not be those of one process, if the ranks divided its batches."""
    if isinstance(algorithm, GAIL):
        return "whose discriminator cuts batches of its own"
    if isinstance(algorithm, DiscreteCRR):
        return "whose loss multiplies each sample with every other of its batch"
    if hasattr(algorithm, "wrapped_algorithm"):
        return "whose curiosity loss is computed before the batch is divided"
    return "whose agents each have a part of the batch" * hasattr(algorithm, "_dispatcher")


def _start(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    session, algorithm, params = Session.current(), trainer.algorithm, trainer.params
    _require_supported(algorithm)
    name = type(algorithm).__name__
    _describe(trainer)
    session.work.cannot_scale("a Tianshou trainer that is not started by run()")
    size = params.batch_size or getattr(params, "collection_step_num_env_steps", 0) or 0
    if reason := _why_whole(algorithm):
        session.work.whole_batch(size, name, reason)
    if isinstance(trainer, OnPolicyTrainer) and size:
        session.work.batch_size(size)
    collectors = (
        {"training_collector": params.training_collector} if isinstance(trainer, OnlineTrainer) else {}
    )
    session.model.attach({name: algorithm, **collectors})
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


def _shard(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if Session.current().distributed:
        trainer._buffer = own_episodes(trainer._buffer)


def _test(original: Callable[..., Any], trainer: Any) -> Any:
    """Every rank plays the test episodes, and the score is that of them all."""
    session = Session.current()
    session.model.check()
    stats = original(trainer)
    _pool(stats)
    session.record.log_metrics({"hvdrl/test_return": stats.returns_stat.mean}, trainer._env_step)
    return stats


def _pool(stats: Any, counter: pacing.Counter | None = None) -> None:
    """The episodes become those of all ranks. The steps, which set the number of updates, become their mean or sum."""
    group = Session.current().group
    if group.size == 1:
        return
    ranks = group.gather(
        "pool what was collected", (stats.n_collected_steps, stats.returns, stats.lens)
    ).values()
    total = sum(steps for steps, _, _ in ranks)
    stats.n_collected_steps = counter(total) if counter else total // len(ranks)
    if played := [(returns, lens) for _, returns, lens in ranks if len(lens)]:
        stats.returns, stats.lens = map(np.concatenate, zip(*played, strict=True))
        stats.n_collected_episodes = len(stats.lens)
        stats.returns_stat, stats.lens_stat = map(
            SequenceSummaryStats.from_sequence, (stats.returns, stats.lens)
        )


def _stop_together(original: Callable[..., bool], trainer: Any, **kwargs: Any) -> bool:
    return Session.current().group.any("ask stop_fn", original(trainer, **kwargs))
