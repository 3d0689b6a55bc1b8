"""Each rank's environments get their own seeds, in worker processes too."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv

from hvdrl.adapter import Patches, Session


def install(patches: Patches) -> None:
    """Rank 0's environments stay as they are, so only the other ranks are patched."""
    Session.current().data.reach_workers(SubprocVecEnv, _call_workers)
    if Session.current().rank:
        patches.wrap(SubprocVecEnv, "reset", _reset_workers)


def _call_workers(envs: SubprocVecEnv, name: Any) -> list[Any] | None:
    return None if envs.closed or envs.waiting else envs.env_method(name)


def _reset_workers(original: Callable[..., Any], envs: Any) -> Any:
    session = Session.current()
    envs._seeds = [session.data.rank_seed(seed) for seed in envs._seeds]
    return original(envs)
