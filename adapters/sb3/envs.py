"""Each rank's environments get their own seeds and their own `Monitor` files, in worker processes too."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import SubprocVecEnv

from hvdrl.adapter import Patches, Session


def install(patches: Patches) -> None:
    """Rank 0's environments stay as they are, so only the other ranks are patched."""
    Session.current().reach_workers(SubprocVecEnv, _call_workers)
    if rank := Session.current().rank:
        patches.wrap(ResultsWriter, "__init__", partial(_own_file, rank))
        patches.wrap(SubprocVecEnv, "__init__", partial(_start_workers, rank))
        patches.wrap(SubprocVecEnv, "reset", _reset_workers)


def _call_workers(envs: SubprocVecEnv, name: Any) -> list[Any] | None:
    return None if envs.closed or envs.waiting else envs.env_method(name)


def _own_file(
    rank: int, original: Callable[..., None], writer: Any, filename: str = "", *a: Any, **k: Any
) -> None:
    """Beside rank 0's, where `load_results` finds it."""
    ending = f"rank{rank}.{Monitor.EXT}"
    if os.path.isdir(filename):
        filename = os.path.join(filename, ending)
    elif not filename.endswith(ending):
        stem = filename.removesuffix(Monitor.EXT)
        filename = stem + ("" if stem.endswith((".", os.sep)) or not stem else ".") + ending
    original(writer, filename, *a, **k)


def _start_workers(
    rank: int, original: Callable[..., None], envs: Any, env_fns: Any, *a: Any, **k: Any
) -> None:
    original(envs, [partial(_make_in_worker, rank, make) for make in env_fns], *a, **k)


def _make_in_worker(rank: int, make: Callable[[], Any]) -> Any:
    Patches().wrap(ResultsWriter, "__init__", partial(_own_file, rank))
    return make()


def _reset_workers(original: Callable[..., Any], envs: Any) -> Any:
    session = Session.current()
    envs._seeds = [session.rank_seed(seed) for seed in envs._seeds]
    return original(envs)
