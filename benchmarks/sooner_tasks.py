"""The trainings of `hvdrl bench sooner`, as ordinary scripts for one process, and the worker that runs them."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from d3rlpy.preprocessing import StandardObservationScaler
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import hvdrl
from hvdrl.data.pace import Pace
from hvdrl.job import open_jobs
from hvdrl.sync.tuning import StepTuning

POINTS = 20
EPISODES = 8

Policy = Callable[[np.ndarray], np.ndarray]


class Curve:
    """The return at even distances in the script's steps. The clock stands still while episodes are played."""

    def __init__(self, task: "Task", seed: int, stops: bool) -> None:
        self.points: list[tuple[int, float, float]] = []
        """Updates, seconds and the return."""
        self._task, self._seed, self._stops = task, seed, stops
        self._start: float | None = None

    def step(self, step: int, policy: Policy) -> None:
        self._start = self._start or time.perf_counter()
        if step % (self._task.steps // POINTS):
            return
        hvdrl.barrier()
        paused, job = time.perf_counter(), open_jobs.current()
        assert job is not None
        own = self._play(policy, [self._seed * 100 + n for n in range(hvdrl.rank(), EPISODES, hvdrl.size())])
        self.points.append((job.state.turns, paused - self._start, hvdrl.sum(own) / EPISODES))
        self._start += time.perf_counter() - paused

    @property
    def goes_on(self) -> bool:
        return not (self._stops and self.points and self.points[-1][2] >= self._task.target)

    def _play(self, policy: Policy, seeds: list[int]) -> float:
        with open_jobs.alone(), _same_starts():
            envs = [gym.make(self._task.env, max_episode_steps=self._task.horizon) for _ in seeds]
            running, total = (
                {env: env.reset(seed=10_000 + n)[0] for env, n in zip(envs, seeds, strict=True)},
                0.0,
            )
            while running:
                for env, action in zip(list(running), policy(np.array(list(running.values()))), strict=True):
                    running[env], reward, terminated, truncated, _ = env.step(action)
                    total += float(reward)
                    if terminated or truncated:
                        del running[env]
        return total


@contextmanager
def _same_starts() -> Iterator[None]:
    """The seeds of the evaluation are not to be derived for each rank."""
    job = open_jobs.current()
    assert job is not None
    with job.patches.paused():
        yield


class _Evaluation(BaseCallback):
    def __init__(self, curve: Curve) -> None:
        super().__init__()
        self._curve = curve

    def _on_step(self) -> bool:
        self._curve.step(self.num_timesteps, self._act)
        return self._curve.goes_on

    def _act(self, states: Any) -> np.ndarray:
        normaliser = self.model.get_vec_normalize_env()
        return self.model.predict(
            normaliser.normalize_obs(states) if normaliser else states, deterministic=True
        )[0]


def landings(seed: int, count: int = 100) -> d3rlpy.dataset.ReplayBuffer:
    """From Gymnasium's controller, with one action in ten at random."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, draw, episodes = gym.make("LunarLander-v3"), np.random.default_rng(seed), []
    for _ in range(count):
        state, rows, terminated, truncated = env.reset(seed=int(draw.integers(2**31)))[0], [], False, False
        while not (terminated or truncated):
            action = int(draw.integers(4)) if draw.random() < 0.1 else heuristic(env, state)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, [action], np.array([reward], np.float32)))
            state = following
        states, actions, rewards = map(np.array, zip(*rows, strict=True))
        episodes.append(d3rlpy.dataset.Episode(states, actions, rewards, terminated))
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes)


def cql(task: "Task", seed: int, curve: Curve) -> None:
    """d3rlpy's defaults, with its scaler for observations."""

    def callback(algo: Any, epoch: int, step: int) -> None:
        curve.step(step, algo.predict)

    d3rlpy.seed(seed)
    quiet: dict[str, Any] = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algo = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=StandardObservationScaler()).create()
    for _ in algo.fitter(landings(seed), task.steps, task.steps // POINTS, callback=callback, **quiet):
        if not curve.goes_on:
            break


def sac(task: "Task", seed: int, curve: Curve) -> None:
    """The RL Zoo's settings, with smaller networks."""
    model = SAC("MlpPolicy", task.env, 1e-3, policy_kwargs={"net_arch": [64, 64]}, seed=seed)
    model.learn(task.steps, _Evaluation(curve))


def ppo(task: "Task", seed: int, curve: Curve) -> None:
    """The RL Zoo's settings, for the first part of its million steps."""
    settings: dict[str, Any] = {
        "n_steps": 512,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.92,
        "clip_range": 0.1,
    }
    settings |= {
        "learning_rate": 2.0633e-5,
        "ent_coef": 0.000401762,
        "vf_coef": 0.58096,
        "max_grad_norm": 0.8,
    }
    network = {
        "log_std_init": -2,
        "ortho_init": False,
        "activation_fn": torch.nn.ReLU,
        "net_arch": [256, 256],
    }
    envs = VecNormalize(make_vec_env(task.env, 1, seed), gamma=settings["gamma"])
    PPO("MlpPolicy", envs, policy_kwargs=network, seed=seed, **settings).learn(task.steps, _Evaluation(curve))


class Task(NamedTuple):
    train: Callable[["Task", int, Curve], None]
    env: str
    steps: int
    target: float
    weight: int
    """About how long it takes, beside the others."""
    horizon: int = 600
    """The most steps of an evaluation episode."""


TASKS = {
    "CQL": Task(cql, "LunarLander-v3", 8_000, 150, 3),
    "SAC": Task(sac, "Pendulum-v1", 6_400, -250, 4, 200),
    "PPO": Task(ppo, "HalfCheetah-v5", 40_960, 100, 8, 250),
}


class Trial(NamedTuple):
    task: str
    seed: int
    ranks: int
    factor: int
    """How many steps each stands for: 1 as configured, or the N of `sooner`."""


@contextmanager
def _retuned(factor: int) -> Iterator[None]:
    """The control: one process takes the settings that `sooner` gives that many ranks."""
    job, tuning = open_jobs.current(), StepTuning()
    assert job is not None
    with (
        mock.patch.object(Pace, "factor", factor),
        register_optimizer_step_pre_hook(
            lambda opt, *_: tuning.apply(opt, job.pace.lr_factor(opt), True, True)
        ),
        register_optimizer_step_post_hook(lambda *_: tuning.restore()),
    ):
        yield


def stops_early(ranks: int, factor: int) -> bool:
    return ranks > min(factor, 4)


def run(trial: Trial) -> dict[str, Any]:
    """Ranks with no `sooner`, and eight with it, stop at the target: the rest would take longest and say least."""
    task = TASKS[trial.task]
    curve = Curve(task, trial.seed, stops=stops_early(trial.ranks, trial.factor))

    @hvdrl.distribute(sooner=trial.factor > 1, tracking=False)
    def train() -> dict[str, float]:
        job = open_jobs.current()
        assert job is not None
        with _retuned(trial.factor) if trial.factor > trial.ranks else nullcontext():
            task.train(task, trial.seed, curve)
        return (
            {name: found.scale for name, found in job.engine.noise.estimates().items()} if job.engine else {}
        )

    return {**trial._asdict(), "noise": train(), "points": curve.points}


if __name__ == "__main__":
    for fields in json.loads(sys.argv[1]):
        result = run(Trial(*fields))
        if hvdrl.is_main():
            with open(sys.argv[2], "a") as results:
                print(json.dumps(result), file=results)
