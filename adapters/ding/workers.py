"""Collectors, buffers and evaluators: every answer that steers the training loop is the same on all ranks."""

import math
from collections.abc import Callable
from typing import Any

from ding.data.buffer import DequeBufferWrapper
from ding.envs import BaseEnvManager
from ding.worker import (
    AdvancedReplayBuffer,
    EpisodeSerialCollector,
    InteractionSerialEvaluator,
    NaiveReplayBuffer,
    SampleSerialCollector,
)

import hvdrl
from hvdrl.adapter import Patches, Session, derive_seed


def install(patches: Patches) -> None:
    """Wrap the collectors, the evaluator, the buffers and the environments' seeds."""
    for collector in (SampleSerialCollector, EpisodeSerialCollector):
        patches.wrap(collector, "collect", collect)
    patches.wrap(InteractionSerialEvaluator, "eval", evaluate_on_main)
    for buffer in (AdvancedReplayBuffer, NaiveReplayBuffer, DequeBufferWrapper):
        patches.wrap(buffer, "sample", _sample)
    patches.wrap(BaseEnvManager, "seed", _seed)


def collect(original: Callable[..., Any], collector: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Schedules and `max_env_step` follow the count of steps, so it grows by the ranks' mean."""
    session, before = Session.current(), collector._total_envstep_count
    if not isinstance(collector._episode_info, _Episodes):
        collector._episode_info = _Episodes(collector._episode_info)
    data = original(collector, *args, **kwargs)
    own = collector._total_envstep_count - before
    session.record.count_env_steps(own)
    counts = session.group.gather("count the steps", own).values()
    collector._total_envstep_count = before + math.ceil(sum(counts) / len(counts))
    session.model.pool()
    return data


def evaluate_on_main(original: Callable[..., Any], evaluator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 evaluates, and all ranks get its verdict on whether to stop."""
    Session.current().model.check()  # It may save the best checkpoint.
    return hvdrl.main_only(original)(evaluator, *args, **kwargs)


class _Episodes(list[dict[str, Any]]):
    """A collector's record of finished episodes, which it clears whenever it logs."""

    def append(self, episode: dict[str, Any]) -> None:
        super().append(episode)
        if Session.is_open():
            Session.current().record.count_episode(episode["reward"], episode["step"])


def _sample(original: Callable[..., Any], buffer: Any, size: int, *args: Any, **kwargs: Any) -> Any:
    """A buffer that is not ready gives None, which ends the round of updates."""
    session = Session.current()
    session.work.whole_batch(size, "DI-engine")
    batch = original(buffer, size, *args, **kwargs)
    if session.group.any("fill the buffers", batch is None):
        return None
    session.record.count_samples(size)
    return batch


def _seed(original: Callable[..., None], manager: Any, seed: Any, *args: Any, **kwargs: Any) -> None:
    """The workers may be fresh processes, where nothing would derive a rank's seeds."""
    if rank := Session.current().group.rank:
        if isinstance(seed, dict):
            seed = {env: derive_seed(one, rank, 30) for env, one in seed.items()}
        else:
            seed = (
                [derive_seed(one, rank, 30) for one in seed]
                if isinstance(seed, list)
                else derive_seed(seed, rank, 30)
            )
    original(manager, seed, *args, **kwargs)
