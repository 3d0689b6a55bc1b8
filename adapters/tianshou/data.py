"""Gives each rank its own samples: from buffers, which all start at seed 42, and from worker processes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tianshou.data import BaseCollector, ReplayBuffer, VectorReplayBuffer
from tianshou.env import BaseVectorEnv

from hvdrl import jobs
from hvdrl.data.seeds import Seeds
from hvdrl.data.shards import partition, require_enough
from hvdrl.fingerprint import fingerprint
from hvdrl.plugins.patches import Patches


def install(patches: Patches) -> None:
    if seeds := jobs.require().seeds:
        patches.wrap(ReplayBuffer, "sample_indices", partial(_sample_apart, seeds))
        patches.wrap(VectorReplayBuffer, "sample_indices", partial(_sample_apart, seeds))
        patches.wrap(BaseVectorEnv, "seed", partial(_seed_workers, seeds))
        patches.wrap(BaseVectorEnv, "reset", partial(_reset_workers, seeds))
        patches.wrap(BaseCollector, "collect", partial(_act_apart, seeds))


def own_episodes(buffer: Any) -> Any:
    """A view of an offline buffer that samples this rank's episodes only."""
    job = jobs.require()
    group = job.group
    same = group.agree("compare datasets", fingerprint((buffer.obs, buffer.act)))
    plain = type(buffer) in (ReplayBuffer, VectorReplayBuffer) and buffer.stack_num == 1
    if not (same and plain and job.options.shard):
        job.note("shards", "each rank samples all of its buffer" if same else "the ranks' buffers differ")
        return buffer
    indices = buffer.sample_indices(0)
    episodes = np.split(indices, np.flatnonzero(buffer.next(indices) == indices)[:-1] + 1)
    require_enough(len(episodes), len(group.active), "episodes", "pass shard=False")
    parts = partition(list(map(len, episodes)), len(group.active))
    own = np.concatenate([episodes[number] for number in parts[group.position]])
    job.note("shards", " + ".join(str(len(part)) for part in parts) + " episodes")
    view = object.__new__(type(buffer))
    vars(view).update(vars(buffer), sample_indices=lambda size: np.random.choice(own, size) if size else own)
    return view


def _sample_apart(seeds: Seeds, original: Callable[..., Any], buffer: Any, batch_size: int | None) -> Any:
    if batch_size and (seed := seeds.fresh(buffer)) is not None:
        buffer._random_state.seed(seed)
    return original(buffer, batch_size)


def _seed_workers(seeds: Seeds, original: Callable[..., Any], envs: Any, seed: Any = None) -> Any:
    if seed is None or not seeds.training:
        return original(envs, seed)
    seeds.fresh(envs)
    each = range(seed, seed + envs.env_num) if isinstance(seed, int) else seed
    return original(envs, [seeds.for_rank(one) for one in each])


def _reset_workers(seeds: Seeds, original: Callable[..., Any], envs: Any, *args: Any, **kwargs: Any) -> Any:
    if (seed := seeds.fresh(envs)) is not None:
        envs.seed(seed)
    if seeds.training and kwargs.get("seed") is not None:
        kwargs["seed"] = seeds.for_rank(kwargs["seed"])
    return original(envs, *args, **kwargs)


def _act_apart(
    seeds: Seeds, original: Callable[..., Any], collector: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Random warm-up actions come from copies of the workers' action spaces."""
    if (seed := seeds.fresh(collector)) is not None:
        spaces = collector._action_space
        for index, space in enumerate(spaces if isinstance(spaces, list) else [spaces]):
            space.seed(seed + index)
    return original(collector, *args, **kwargs)
