"""`batch="split"`: the returns of one process and of several ranks, against the script's steps, over five seeds."""

from pathlib import Path
from typing import Any

import d3rlpy
import gymnasium as gym
import numpy as np
from d3rlpy.preprocessing import MinMaxActionScaler, MultiplyRewardScaler
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, report, result_of

SEEDS, BATCH, POINTS = 5, 256, 6
_SAC, _PPO = "d3rlpy's SAC on Pendulum, offline", "Stable-Baselines3's PPO on CartPole"
_STRIDES = {_SAC: 100, _PPO: 4096}
_STUDENT_T = 2.776  # For a 95% interval of the mean of five.


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    launchers = {"one process": ("python", 1), f"{ranks} ranks": ("horovodrun", ranks)}
    found = {name: result_of(commands(*how, "split_returns")) for name, how in launchers.items()}
    curves = {task: {name: np.array(own[task]) for name, own in found.items()} for task in _STRIDES}
    rows = [
        [
            task,
            name,
            *(f"{mean:.0f} ± {margin:.0f}" for mean, margin in zip(own.mean(0), _margin(own), strict=True)),
        ]
        for task in curves
        for name, own in curves[task].items()
    ]
    tables.show(
        f"Returns of {SEEDS} seeds, with 95% intervals", ["", "", *map(str, range(1, POINTS + 1))], rows
    )
    if plots:
        _plot(curves, plots / "split.png")


def _margin(returns: np.ndarray) -> np.ndarray:
    return _STUDENT_T * returns.std(axis=0, ddof=1) / np.sqrt(SEEDS)


def _plot(curves: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, task in zip(figure.subplots(1, 2), curves, strict=True):
        steps = np.arange(1, POINTS + 1) * _STRIDES[task]
        for name, returns in curves[task].items():
            mean, margin = returns.mean(axis=0), _margin(returns)
            axes.plot(steps, mean, label=name)
            axes.fill_between(steps, mean - margin, mean + margin, alpha=0.2)
        axes.set(title=task, xlabel="the script's steps", ylabel="return")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def _random_transitions(seed: int, episodes: int = 400, length: int = 50) -> d3rlpy.dataset.MDPDataset:
    envs, rng = gym.make_vec("Pendulum-v1", episodes, "sync"), np.random.default_rng(seed)
    observations, rewards = [envs.reset(seed=seed, options={"y_init": 8.0})[0]], []
    actions = rng.uniform(-2, 2, (length, episodes, 1)).astype(np.float32)
    for action in actions:
        observation, reward, *_ = envs.step(action)
        observations.append(observation)
        rewards.append(reward[:, None])
    columns = (
        np.swapaxes(c, 0, 1).reshape(episodes * length, -1) for c in (observations[:-1], actions, rewards)
    )
    ends = np.arange(1, episodes * length + 1) % length == 0
    return d3rlpy.dataset.MDPDataset(*columns, terminals=np.zeros_like(ends), timeouts=ends)


@hvdrl.main_only
def _evaluate(act: Any, task: str) -> float:
    envs = gym.make_vec(task, 20, "sync")
    observations, totals, running = envs.reset(seed=10_000)[0], np.zeros(20), np.ones(20, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        totals += rewards * running
        running &= ~(terminated | truncated)
    return float(totals.mean())


def _ppo(seed: int) -> list[float]:
    """With the library's defaults, and its rollout of 2,048 steps taken from eight environments."""
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed), n_steps=256, seed=seed)
    return [
        _evaluate(lambda observations: model.predict(observations)[0], "CartPole-v1")
        for _ in range(POINTS)
        if model.learn(_STRIDES[_PPO], reset_num_timesteps=False)
    ]


def _sac(seed: int) -> list[float]:
    d3rlpy.seed(seed)
    data = _random_transitions(seed)
    algo = d3rlpy.algos.SACConfig(
        batch_size=BATCH,
        gamma=0.98,
        tau=0.1,
        actor_learning_rate=3e-3,
        critic_learning_rate=3e-3,
        initial_temperature=0.1,
        action_scaler=MinMaxActionScaler(np.array([-2.0]), np.array([2.0])),
        reward_scaler=MultiplyRewardScaler(0.1),
    ).create()
    algo.build_with_dataset(data)
    epochs = algo.fitter(data, POINTS * _STRIDES[_SAC], _STRIDES[_SAC], save_interval=POINTS)
    return [_evaluate(algo.predict, "Pendulum-v1") for _ in epochs]


if __name__ == "__main__":
    tasks = {_SAC: _sac, _PPO: _ppo}
    jobs = {task: hvdrl.distribute(train, batch="split", tracking=False) for task, train in tasks.items()}
    returns = {task: list(map(job, range(SEEDS))) for task, job in jobs.items()}
    if hvdrl.is_main():
        report(returns)
