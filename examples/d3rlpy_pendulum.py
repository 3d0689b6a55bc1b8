"""Offline CQL, IQL, SAC, DDPG or BC on Pendulum, from data that this script records.

    horovodrun -np 2 python examples/d3rlpy_pendulum.py --algo cql
    hvdrl sweep --seeds 5 --grid algo=cql,iql,bc examples/d3rlpy_pendulum.py

Apart from the decorator and the device, it is an ordinary d3rlpy script.
"""

import argparse

import d3rlpy
import gymnasium as gym
import numpy as np
from d3rlpy.preprocessing import MinMaxActionScaler, MultiplyRewardScaler, StandardObservationScaler

import hvdrl

MAX_TORQUE = 2.0


def swing_up(observation: np.ndarray) -> float:
    """Pump energy in until the pole can reach the top, then balance it."""
    cos, sin, speed = observation
    if cos > 0.85:
        return float(-10 * np.arctan2(sin, cos) - 2 * speed)
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return float(0.5 * missing_energy * (speed if abs(speed) > 0.05 else 1.0))


def record(seed: int, episodes: int = 400, length: int = 50) -> d3rlpy.dataset.MDPDataset:
    """Short episodes from fast starts: half of them random, half from the controller with noise."""
    env = gym.make("Pendulum-v1")
    rng = np.random.default_rng(seed)
    observations, actions, rewards = [], [], []
    for episode in range(episodes):
        observation, _ = env.reset(seed=int(rng.integers(2**31)), options={"y_init": 8.0})
        for _ in range(length):
            if episode % 2:
                torque = rng.uniform(-MAX_TORQUE, MAX_TORQUE)
            else:
                torque = np.clip(swing_up(observation), -MAX_TORQUE, MAX_TORQUE) + rng.normal(0, 0.5)
            action = np.clip([torque], -MAX_TORQUE, MAX_TORQUE).astype(np.float32)
            observations.append(observation)
            actions.append(action)
            observation, reward, *_ = env.step(action)
            rewards.append(reward)
    timeouts = np.arange(1, episodes * length + 1) % length == 0
    return d3rlpy.dataset.MDPDataset(
        np.array(observations), np.array(actions), np.array(rewards), np.zeros(len(rewards)), timeouts
    )


def configure(algo: str) -> d3rlpy.base.LearnableConfig:
    network = d3rlpy.models.VectorEncoderFactory([64, 64])
    inputs = {
        "batch_size": 128,
        "observation_scaler": StandardObservationScaler(),
        "action_scaler": MinMaxActionScaler(np.array([-MAX_TORQUE]), np.array([MAX_TORQUE])),
    }
    if algo == "bc":
        return d3rlpy.algos.BCConfig(**inputs, encoder_factory=network)
    common = inputs | {
        "actor_encoder_factory": network,
        "critic_encoder_factory": network,
        "actor_learning_rate": 1e-3,
        "critic_learning_rate": 3e-3,
        "gamma": 0.98,
        "tau": 0.02,
        "reward_scaler": MultiplyRewardScaler(0.1),
    }
    if algo == "ddpg":
        return d3rlpy.algos.DDPGConfig(**common)
    if algo == "iql":
        return d3rlpy.algos.IQLConfig(**common, value_encoder_factory=network, expectile=0.8, weight_temp=10)
    common |= {"temp_learning_rate": 1e-3, "initial_temperature": 0.1}
    if algo == "sac":
        return d3rlpy.algos.SACConfig(**common)
    return d3rlpy.algos.CQLConfig(
        **common, alpha_learning_rate=1e-3, n_action_samples=1, conservative_weight=0.1
    )


def evaluate(agent: d3rlpy.algos.QLearningAlgoBase, seed: int, episodes: int = 100) -> float:
    envs = gym.make_vec("Pendulum-v1", episodes, vectorization_mode="sync")
    observations, _ = envs.reset(seed=10_000 * (seed + 1))
    returns = np.zeros(episodes)
    for _ in range(200):
        observations, rewards, *_ = envs.step(agent.predict(observations))
        returns += rewards
    return float(returns.mean())


@hvdrl.distribute
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", choices=["cql", "iql", "sac", "ddpg", "bc"], default="cql")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    d3rlpy.seed(args.seed)
    dataset = record(args.seed)
    agent = configure(args.algo).create(device=hvdrl.device())
    scores = {"return": lambda agent, dataset: evaluate(agent, args.seed, episodes=20)}
    agent.fit(dataset, n_steps=args.steps, n_steps_per_epoch=min(args.steps, 500), evaluators=scores)
    agent.save(f"pendulum_{args.algo}.d3")
    print(f"mean return: {evaluate(agent, args.seed):.1f}")


if __name__ == "__main__":
    main()
