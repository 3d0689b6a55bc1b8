"""Stable-Baselines3's PPO on CartPole, in a script that never imports hvdrl.

hvdrl run -np 2 examples/sb3_gymnasium.py
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--episodes", type=int, default=20, help="of the evaluation")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    envs = make_vec_env("CartPole-v1", n_envs=8, seed=args.seed)
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=128, learning_rate=1e-3, seed=args.seed)
    model.learn(args.steps)
    model.save("ppo_cartpole")
    score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", seed=10_000), args.episodes)
    print(f"mean return: {score:.1f}")


if __name__ == "__main__":
    main()
