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
    if rank := Session.current().rank:
        patches.wrap(ResultsWriter, "__init__", partial(_own_file, rank))
        patches.wrap(SubprocVecEnv, "__init__", partial(_start_workers, rank))
        patches.wrap(SubprocVecEnv, "reset", _reset_workers)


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
    if session.training:
        fresh = session.fresh_seed(envs)
        envs._seeds = [
            session.rank_seed(seed) if seed is not None else fresh and fresh + index
            for index, seed in enumerate(envs._seeds)
        ]
    return original(envs)
