"""Stable-Baselines3: how well PPO and SAC learn on several ranks, and how fast PPO steps beside one rank."""

import sys
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, report, result_of
from hvdrl.benchmarks.rounds import Entry, Stopwatch, alternate, started

SEEDS = (1, 2, 3)
ROLLOUT = 2048  # PPO's default.


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    entries = {
        "1 rank": Entry(commands("python", 1, "online", "speed"), 1, {}),
        "1 rank, 1 thread": Entry(commands("python", 1, "online", "speed"), 1, {"OMP_NUM_THREADS": "1"}),
        f"{ranks} processes that never communicate": Entry(
            commands("python", ranks, "online", "speed"), ranks, {"OMP_NUM_THREADS": "1"}
        ),
        f"{ranks} ranks": Entry(commands("horovodrun", ranks, "online", "speed"), ranks, {}),
    }
    with started(entries) as contenders:
        results = alternate(contenders, rounds, steps=1)
    rates = {
        name: np.array([sum(ROLLOUT / own.total for own in r) for r in found])
        for name, found in results.items()
    }
    ours = rates[f"{ranks} ranks"]
    rows = [[name, f"{np.median(rate):.0f}", tables.spread(ours / rate)] for name, rate in rates.items()]
    tables.show(
        f"PPO's defaults on CartPole, {rounds} rounds", ["", "env steps/s", f"{ranks} ranks against it"], rows
    )
    own = np.median([found for each in results[f"{ranks} ranks"] for found in each], 0) * 1000
    parts = [own[1], own[0] - own[1:].sum(), *own[2:]]
    header = ["collecting", "training", "communication", "waiting"]
    tables.show("Milliseconds of a rank per rollout", header, [[f"{part:.0f}" for part in parts]])


def run_learning(ranks: int, rounds: int, plots: Path | None) -> None:
    returns = result_of(commands("horovodrun", ranks, "online", "learn"))
    rows = [[name, *(f"{score:.0f}" for score in scores)] for name, scores in returns.items()]
    tables.show(
        f"Mean return over 50 episodes, {ranks} ranks", ["", *(f"seed {seed}" for seed in SEEDS)], rows
    )


def speed() -> None:
    """A step of the stopwatch is one rollout, and the training on it."""
    stopwatch, model = Stopwatch(settling=0), PPO("MlpPolicy", "CartPole-v1", seed=0)

    def train() -> None:
        stopwatch.sampled()
        PPO.train(model)

    vars(model)["train"] = train
    model.learn(10**9, lambda *_: model.num_timesteps % ROLLOUT != 1 or stopwatch.stepped())


def learn() -> None:
    returns: dict[str, list[float]] = {
        "PPO, CartPole, 40,000 steps a rank": [],
        "SAC, Pendulum, 5,000 steps a rank": [],
    }
    for seed in SEEDS:
        envs = make_vec_env("CartPole-v1", 8, seed)
        ppo = PPO("MlpPolicy", envs, n_steps=64, batch_size=128, learning_rate=1e-3, seed=seed).learn(40_000)
        small = {"net_arch": [64, 64]}
        sac = SAC(
            "MlpPolicy", "Pendulum-v1", 3e-3, gamma=0.98, tau=0.02, policy_kwargs=small, seed=seed
        ).learn(5000)
        for scores, model, task in zip(
            returns.values(), (ppo, sac), ("CartPole-v1", "Pendulum-v1"), strict=True
        ):
            scores.append(float(np.mean(evaluate_policy(model, make_vec_env(task, 50, 10_000), 50)[0])))
    if hvdrl.is_main():
        report(returns)


if __name__ == "__main__":
    hvdrl.distribute({"speed": speed, "learn": learn}[sys.argv[1]])()
