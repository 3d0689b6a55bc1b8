"""Offline SAC on Pendulum with `batch="split"`: return against samples and time, on one rank and on several."""

import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium as gym
import numpy as np
from d3rlpy.preprocessing import MinMaxActionScaler, MultiplyRewardScaler

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, report, result_of

SEEDS, BATCH, EPOCHS, STEPS_PER_EPOCH = 5, 256, 6, 100
_STUDENT_T = 2.776  # For a 95% interval of the mean of five.


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    launchers = {"1 rank": ("python", 1), f"{ranks} ranks": ("horovodrun", ranks)}
    by_seed = [
        [result_of(commands(*how, "split", seed)) for how in launchers.values()] for seed in range(SEEDS)
    ]
    curves = dict(zip(launchers, np.array(by_seed).transpose(1, 3, 0, 2), strict=True))
    alone = curves["1 rank"][0][:, -1]
    rows = [
        [
            name,
            f"{returns[:, -1].mean():.0f} ± {_margin(returns)[-1]:.0f}",
            tables.spread(alone / seconds[:, -1]),
        ]
        for name, (seconds, returns) in curves.items()
    ]
    title = f"SAC after {EPOCHS * STEPS_PER_EPOCH} steps of {BATCH} samples, {SEEDS} seeds"
    tables.show(title, ["", "return, with its 95% interval", "speed against one rank"], rows)
    if plots:
        _plot(curves, title, plots / "split.png")


def _margin(returns: np.ndarray) -> np.ndarray:
    return _STUDENT_T * returns.std(axis=0, ddof=1) / np.sqrt(SEEDS)


def _plot(curves: dict[str, np.ndarray], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_samples, by_time = figure.subplots(1, 2, sharey=True)
    samples = np.arange(1, EPOCHS + 1) * STEPS_PER_EPOCH * BATCH / 1000
    for name, (seconds, returns) in curves.items():
        mean, margin = returns.mean(axis=0), _margin(returns)
        for axes, x in [(by_samples, samples), (by_time, seconds.mean(axis=0))]:
            axes.plot(x, mean, label=name)
            axes.fill_between(x, mean - margin, mean + margin, alpha=0.2)
    by_samples.set(xlabel="thousand samples", ylabel="return")
    by_time.set(xlabel="seconds of training")
    by_time.legend(loc="lower right")
    figure.suptitle(f"{title}: means and 95% intervals")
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
def _evaluate(algo: d3rlpy.algos.SAC) -> float:
    envs = gym.make_vec("Pendulum-v1", 20, "sync")
    observations, total = envs.reset(seed=10_000)[0], 0.0
    for _ in range(200):
        observations, rewards, *_ = envs.step(algo.predict(observations))
        total += rewards.mean()
    return total


@hvdrl.distribute(batch="split", tracking=False)
def main(seed: int) -> None:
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
    curve, seconds, start = [], 0.0, time.perf_counter()
    for _ in algo.fitter(data, EPOCHS * STEPS_PER_EPOCH, STEPS_PER_EPOCH, save_interval=EPOCHS):
        seconds += time.perf_counter() - start
        curve.append((seconds, _evaluate(algo)))
        start = time.perf_counter()
    if hvdrl.is_main():
        report(curve)


if __name__ == "__main__":
    main(int(sys.argv[1]))
