"""Gives each rank its own samples: from buffers, which all start at seed 42, and from worker processes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tianshou.data import BaseCollector, ReplayBuffer, VectorReplayBuffer
from tianshou.env import BaseVectorEnv, ShmemVectorEnv, SubprocVectorEnv

import hvdrl
from hvdrl.adapter import Patches, Session, fingerprint


def install(patches: Patches) -> None:
    """Set the ranks' buffers, environments and warm-up actions apart."""
    session = Session.current()
    for kind in (SubprocVectorEnv, ShmemVectorEnv):
        session.data.reach_workers(kind, _call_workers)
    if hvdrl.size() > 1:
        sample = partial(_sample_apart, session, [])
        patches.wrap(ReplayBuffer, "sample_indices", sample)
        patches.wrap(VectorReplayBuffer, "sample_indices", sample)
        patches.wrap(BaseVectorEnv, "seed", partial(_seed_workers, session))
        patches.wrap(BaseVectorEnv, "reset", partial(_reset_workers, session))
        patches.wrap(BaseCollector, "collect", partial(_act_apart, session))


def own_episodes(buffer: Any) -> Any:
    """A view of an offline buffer that samples this rank's episodes only."""
    session = Session.current()
    group = session.group
    same = group.agree("compare datasets", fingerprint((buffer.obs, buffer.act)))
    if not same:
        session.data.compare_data("the offline buffer", buffer.obs[buffer.sample_indices(0)], buffer)
    plain = type(buffer) in (ReplayBuffer, VectorReplayBuffer) and buffer.stack_num == 1
    if not (same and plain and session.options.shard):
        session.record.note(
            "shards", "each rank samples all of its buffer" if same else "the ranks' buffers differ"
        )
        return buffer
    indices = buffer.sample_indices(0)
    episodes = np.split(indices, np.flatnonzero(buffer.next(indices) == indices)[:-1] + 1)
    parts = session.data.partition(list(map(len, episodes)), "episodes", "pass shard=False")
    own = np.concatenate([episodes[number] for number in parts[group.position]])
    session.record.note("shards", " + ".join(str(len(part)) for part in parts) + " episodes")
    view = object.__new__(type(buffer))
    vars(view).update(vars(buffer), sample_indices=lambda size: np.random.choice(own, size) if size else own)
    return view


def _call_workers(envs: Any, name: Any) -> list[Any] | None:
    return None if envs.is_closed or envs.is_async else [worker.get_env_attr(name) for worker in envs.workers]


def _sample_apart(
    session: Session, outer: list[Any], original: Callable[..., Any], buffer: Any, batch_size: int | None
) -> Any:
    """A buffer's parts are seeded with it, so that a checkpoint need only know of the whole."""
    if batch_size and not outer and (seed := session.data.fresh_seed(buffer)) is not None:
        for number, part in enumerate([buffer, *vars(buffer).get("buffers", ())]):
            part._random_state.seed([seed, number])
    outer.append(buffer)
    try:
        return original(buffer, batch_size)
    finally:
        outer.pop()


def _seed_workers(session: Session, original: Callable[..., Any], envs: Any, seed: Any = None) -> Any:
    if seed is None or not session.training:
        return original(envs, seed)
    session.data.fresh_seed(envs)
    each = range(seed, seed + envs.env_num) if isinstance(seed, int) else seed
    return original(envs, [session.data.rank_seed(one) for one in each])


def _reset_workers(
    session: Session, original: Callable[..., Any], envs: Any, *args: Any, **kwargs: Any
) -> Any:
    if (seed := session.data.fresh_seed(envs)) is not None:
        envs.seed(seed)
    if kwargs.get("seed") is not None:
        kwargs["seed"] = session.data.rank_seed(kwargs["seed"])
    return original(envs, *args, **kwargs)


def _act_apart(
    session: Session, original: Callable[..., Any], collector: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Random warm-up actions come from copies of the workers' action spaces."""
    if (seed := session.data.fresh_seed(collector)) is not None:
        spaces = collector._action_space
        for index, space in enumerate(spaces if isinstance(spaces, list) else [spaces]):
            space.seed(seed + index)
    return original(collector, *args, **kwargs)
