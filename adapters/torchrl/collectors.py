"""Collectors and parallel environments: their seeds, their share of the frames, and their episodes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import hvdrl
from hvdrl.adapter import Patches, Session
from hvdrl.adapters.torchrl import splitting
from hvdrl.adapters.torchrl.statistics import VecNorms


def install(patches: Patches, collectors: ModuleType) -> None:
    """Divide the collectors' frames, count their episodes, and derive their seeds."""
    session, norms = Session.current(), VecNorms()
    session.model.on_pool(norms.merge)
    for kind in (collectors.Collector, collectors.MultiCollector):
        patches.wrap(kind, "__init__", _share_frames)
    patches.wrap(collectors.BaseCollector, "__iter__", partial(_iterate, patches, norms))
    if hvdrl.size() > 1:
        for kind in (collectors.MultiSyncCollector, collectors.MultiAsyncCollector):
            patches.wrap(kind, "set_seed", partial(_derive_seed, session))


def install_envs(patches: Patches, envs: ModuleType) -> None:
    """Derive the seeds of environments, whose generators the core may not reach."""
    session = Session.current()
    if hvdrl.size() > 1:
        for kind in (envs.EnvBase, envs.ParallelEnv):
            patches.wrap(kind, "set_seed", partial(_derive_seed, session))
        patches.wrap(envs.EnvBase, "reset", partial(_reset_apart, session, envs.ModelBasedEnvBase))


def _share_frames(original: Callable[..., None], collector: Any, /, *args: Any, **kwargs: Any) -> None:
    Session.current().work.cannot_scale("TorchRL")
    splitting.build_collector(original, collector, args, kwargs)


def _iterate(
    patches: Patches, norms: VecNorms, original: Callable[..., Any], collector: Any
) -> Iterator[Any]:
    session = Session.current()
    if session.on_the_side or threading.current_thread() is not threading.main_thread():
        yield from original(collector)
        return
    if (seed := session.data.fresh_seed(collector)) is not None:
        collector.set_seed(seed)
        collector.reset()  # It has reset once already, perhaps to the state that rank 0 starts from.
    norms.watch(getattr(collector, "env", None))
    running: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for batch in original(collector):
        if batch is not None and patches.active:
            _count_episodes(batch, running)
            batch = splitting.whole_batch(collector, batch)
        yield batch


def _count_episodes(batch: Any, running: dict[int, list[float]]) -> None:
    session, mask = Session.current(), batch.get(("collector", "mask"), None)
    columns = [
        batch.get(key, None) for key in [("collector", "traj_ids"), ("next", "reward"), ("next", "done")]
    ]
    session.record.count_env_steps(batch.numel() if mask is None else int(mask.sum()))
    if all(column is not None and column.numel() == batch.numel() for column in columns):
        rows = [(column if mask is None else column[mask]).flatten().tolist() for column in columns]
        for trajectory, reward, done in zip(*rows, strict=True):
            running[trajectory][0] += reward
            running[trajectory][1] += 1
            if done:
                session.record.count_episode(*running.pop(trajectory))


def _derive_seed(
    session: Session, original: Callable[..., Any], owner: Any, seed: Any = None, *a: Any, **k: Any
) -> Any:
    return original(owner, session.data.rank_seed(seed), *a, **k)


def _reset_apart(
    session: Session, imagined: type, original: Callable[..., Any], env: Any, /, *a: Any, **k: Any
) -> Any:
    """Its generator may be a `torch.Generator`, or in a worker, where the core does not reach."""
    if not isinstance(env, imagined) and (seed := session.data.fresh_seed(env)) is not None:
        env.set_seed(seed)
    return original(env, *a, **k)
