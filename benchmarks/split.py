"""`batch="split"`: the time of as many updates, on the ranks, on one core, and in the best single process."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import hvdrl
from hvdrl.benchmarks import tables, trace
from hvdrl.benchmarks.launches import commands, report, result_of
from hvdrl.benchmarks.rounds import Entry, Stopwatch, alternate, started

_SINGLE = ("all cores", "all cores, with workers")
_APART = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
"""Processes that have a rank's share, its allocator, and no communication. They show what dividing can give."""


class _Way(NamedTuple):
    workers: bool = False
    parts: int = 1
    """The process has one of so many parts of each batch and rollout."""


class _Done(Exception):
    """The driver wants no more of this task."""


def _breakout(stepped: Callable[[], bool], way: _Way) -> None:
    """With the RL Zoo's settings for Atari."""
    import ale_py
    import gymnasium as gym
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    gym.register_envs(ale_py)
    kind: Any = partial(SubprocVecEnv, start_method="fork") if way.workers else None
    envs = VecFrameStack(
        make_atari_env("BreakoutNoFrameskip-v4", 8 // way.parts, seed=0, vec_env_cls=kind), 4
    )
    rates: Any = {"learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}
    model = PPO(
        "CnnPolicy", envs, n_steps=128, n_epochs=4, batch_size=256 // way.parts, ent_coef=0.01, **rates
    )
    _learn(model, 128 * envs.num_envs, stepped)
    envs.close()


def _sac(stepped: Callable[[], bool], way: _Way) -> None:
    """With the library's defaults, as the next is."""
    from stable_baselines3 import SAC

    model = SAC(
        "MlpPolicy", "Pendulum-v1", batch_size=256 // way.parts, gradient_steps=min(way.parts, 2), seed=0
    )
    _learn(model, max(2 // way.parts, 1), stepped)


def _ppo(stepped: Callable[[], bool], way: _Way) -> None:
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=2048 // way.parts, batch_size=64 // way.parts, seed=0)
    _learn(model, model.n_steps, stepped)


def _learn(model: Any, every: int, stepped: Callable[[], bool]) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    class Timer(BaseCallback):
        stopping = False

        def _on_rollout_start(self) -> None:
            if model.num_timesteps % every == 0 and model.num_timesteps >= getattr(
                model, "learning_starts", 0
            ):
                self.stopping = self.stopping or not stepped()

        def _on_step(self) -> bool:
            return not self.stopping

    model.learn(10**7, Timer())


def _cql(pixels: bool, stepped: Callable[[], bool], way: _Way) -> None:
    """d3rlpy's defaults: a batch of 256 with Hopper's sizes, or one of 32 stacks of frames."""
    import d3rlpy

    draw, rows = np.random.default_rng(0), 2000
    observations = (
        draw.integers(256, size=(rows, 4, 84, 84), dtype=np.uint8) if pixels else draw.random((rows, 11))
    )
    actions = draw.integers(4, size=(rows, 1)) if pixels else draw.uniform(-1, 1, (rows, 3))
    data = d3rlpy.dataset.MDPDataset(
        observations, actions, draw.random((rows, 1)), np.arange(rows) % 100 == 99
    )
    scaler = d3rlpy.preprocessing.PixelObservationScaler()
    algo = (
        d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler) if pixels else d3rlpy.algos.CQLConfig()
    ).create()
    algo.config.batch_size //= way.parts

    def callback(*_: Any) -> None:
        if not stepped():
            raise _Done

    quiet: Any = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    with suppress(_Done):
        algo.fit(data, 10**6, 10**6, callback=callback, **quiet)


_TASKS: dict[str, tuple[Callable[[Callable[[], bool], _Way], None], int]] = {
    "PPO on Breakout, a rollout": (_breakout, 1),
    "CQL, an update": (partial(_cql, False), 12),
    "Discrete CQL from pixels, an update": (partial(_cql, True), 20),
    "SAC on Pendulum, two updates": (_sac, 40),
    "PPO on CartPole, a rollout": (_ppo, 1),
}
"""Each with the number of its steps in a round."""


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    cores = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    entries = {
        "split": Entry(commands("horovodrun", ranks, "split", "split"), ranks, {}),
        "one core": Entry(commands("python", 1, "split", "core"), 1, {"OMP_NUM_THREADS": "1"}),
        _SINGLE[0]: Entry(commands("python", 1, "split", "threads"), 1, cores),
        _SINGLE[1]: Entry(commands("python", 1, "split", "workers"), 1, cores),
        "apart": Entry(commands("python", ranks, "split", "apart", ranks), ranks, _APART),
    }
    rows = []
    with started(entries) as contenders:
        for task, (_, steps) in _TASKS.items():
            found = alternate(contenders, rounds, steps)
            seconds = {
                name: np.array([max(rank.total for rank in each) for each in own])
                for name, own in found.items()
            }
            best = min(
                _SINGLE if "Breakout" in task else _SINGLE[:1], key=lambda name: np.median(seconds[name])
            )
            best = min(best, "one core", key=lambda name: np.median(seconds[name]))
            ratios = (tables.spread(seconds[name] / seconds["split"]) for name in ("one core", best, "apart"))
            milliseconds = f"{1000 * np.median(seconds['split']):.1f}"
            rows.append([task, milliseconds, *ratios, best])
    header = ["", "ms", "against one core", "the best process", "shares apart", "the best is"]
    tables.show(f"{ranks} ranks with batch='split', {rounds} rounds", header, rows)
    shares = result_of(commands("horovodrun", ranks, "split", "profile"))
    rows = [[task, *(f"{share:.0%}" for share in own)] for task, own in shares.items()]
    tables.show("Where rank 0's time goes", ["", *trace.PARTS], rows)


def _profile() -> None:
    shares = {}
    for name, (task, steps) in _TASKS.items():
        hvdrl.distribute(task, batch="split", tracking=False)((own := trace.Trace(steps)).stepped, _Way())
        shares[name] = own.shares()
    if hvdrl.is_main():
        report(shares)


def _time(how: str, parts: str = "1") -> None:
    stopwatch = Stopwatch(settling=0)
    if how == "core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for task, _ in _TASKS.values():
        train = hvdrl.distribute(task, batch="split", tracking=False) if how == "split" else task
        train(stopwatch.stepped, _Way(how == "workers", int(parts)))


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "profile":
        _profile()
    else:
        _time(*sys.argv[1:])
