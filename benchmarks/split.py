"""`batch="split"`: the time of as many updates, on the ranks, on one core, and in the best single process."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hvdrl
from hvdrl.benchmarks import tables, trace
from hvdrl.benchmarks.launches import commands, report, result_of
from hvdrl.benchmarks.rounds import Entry, Stopwatch, alternate, started

_SINGLE = ("all cores", "all cores, with workers")


class _Done(Exception):
    """The driver wants no more of this task."""


def _breakout(stepped: Callable[[], bool], workers: bool) -> None:
    """With the RL Zoo's settings for Atari."""
    import ale_py
    import gymnasium as gym
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    gym.register_envs(ale_py)
    kind: Any = partial(SubprocVecEnv, start_method="fork") if workers else None
    envs = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 8, seed=0, vec_env_cls=kind), 4)
    rates: Any = {"learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}
    _learn(
        PPO("CnnPolicy", envs, n_steps=128, n_epochs=4, batch_size=256, ent_coef=0.01, **rates), 1024, stepped
    )
    envs.close()


def _small(name: str, task: str, every: int, stepped: Callable[[], bool], workers: bool) -> None:
    """With the library's defaults."""
    import stable_baselines3

    _learn(vars(stable_baselines3)[name]("MlpPolicy", task, seed=0), every, stepped)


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


def _cql(pixels: bool, stepped: Callable[[], bool], workers: bool) -> None:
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

    def callback(*_: Any) -> None:
        if not stepped():
            raise _Done

    quiet: Any = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    with suppress(_Done):
        algo.fit(data, 10**6, 10**6, callback=callback, **quiet)


_TASKS: dict[str, tuple[Callable[[Callable[[], bool], bool], None], int]] = {
    "PPO on Breakout, a rollout": (_breakout, 1),
    "CQL, an update": (partial(_cql, False), 12),
    "Discrete CQL from pixels, an update": (partial(_cql, True), 20),
    "SAC on Pendulum, two updates": (partial(_small, "SAC", "Pendulum-v1", 2), 40),
    "PPO on CartPole, a rollout": (partial(_small, "PPO", "CartPole-v1", 2048), 1),
}
"""Each with the number of its steps in a round."""


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    cores = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    entries = {
        "split": Entry(commands("horovodrun", ranks, "split", "split"), ranks, {}),
        "one core": Entry(commands("python", 1, "split", "core"), 1, {"OMP_NUM_THREADS": "1"}),
        _SINGLE[0]: Entry(commands("python", 1, "split", "threads"), 1, cores),
        _SINGLE[1]: Entry(commands("python", 1, "split", "workers"), 1, cores),
    }
    rows = []
    with started(entries) as contenders:
        for task, (_, steps) in _TASKS.items():
            found = alternate(contenders, rounds, steps)
            seconds = {name: np.array([each[0].total for each in own]) for name, own in found.items()}
            best = min(
                _SINGLE if "Breakout" in task else _SINGLE[:1], key=lambda name: np.median(seconds[name])
            )
            best = min(best, "one core", key=lambda name: np.median(seconds[name]))
            ratios = (tables.spread(seconds[name] / seconds["split"]) for name in ("one core", best))
            milliseconds = f"{1000 * np.median(seconds['split']):.1f}"
            rows.append([task, milliseconds, *ratios, best])
    header = ["", "ms", "against one core", "against the best process", "which is"]
    tables.show(f"{ranks} ranks with batch='split', {rounds} rounds", header, rows)
    shares = result_of(commands("horovodrun", ranks, "split", "profile"))
    rows = [[task, *(f"{share:.0%}" for share in own)] for task, own in shares.items()]
    tables.show("Where rank 0's time goes", ["", *trace.PARTS], rows)


def _profile() -> None:
    shares = {}
    for name, (task, steps) in _TASKS.items():
        hvdrl.distribute(task, batch="split", tracking=False)((own := trace.Trace(steps)).stepped, False)
        shares[name] = own.shares()
    if hvdrl.is_main():
        report(shares)


def _time(how: str) -> None:
    stopwatch = Stopwatch(settling=0)
    if how == "core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for task, _ in _TASKS.values():
        train = hvdrl.distribute(task, batch="split", tracking=False) if how == "split" else task
        train(stopwatch.stepped, how == "workers")


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "profile":
        _profile()
    else:
        _time(sys.argv[1])
