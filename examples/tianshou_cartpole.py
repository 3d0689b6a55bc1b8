"""Tianshou's PPO on CartPole, in a script that never imports hvdrl.

hvdrl run -np 2 examples/tianshou_cartpole.py
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, CollectStats, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic


def environments(count: int, seed: int) -> DummyVectorEnv:
    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")] * count)
    envs.seed(seed)
    return envs


def trunk() -> Net:
    return Net(state_shape=4, hidden_sizes=[64, 64], activation=torch.nn.Tanh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=4096, help="per epoch")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    actor = DiscreteActor(preprocess_net=trunk(), action_shape=2, softmax_output=False)
    algorithm = PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=gym.spaces.Discrete(2), deterministic_eval=True),
        critic=DiscreteCritic(preprocess_net=trunk()),
        optim=AdamOptimizerFactory(lr=1e-3),
        max_grad_norm=0.5,
        return_scaling=True,
    )
    result = algorithm.run_training(
        OnPolicyTrainerParams(
            training_collector=Collector[CollectStats](
                algorithm, environments(8, args.seed), VectorReplayBuffer(512, 8)
            ),
            test_collector=Collector[CollectStats](algorithm, environments(10, 10_000)),
            max_epochs=args.epochs,
            epoch_num_steps=args.steps,
            collection_step_num_env_steps=512,
            update_step_num_repetitions=8,
            batch_size=128,
            test_step_num_episodes=10,
            stop_fn=lambda score: score >= 475,
        )
    )
    torch.save(algorithm.state_dict(), "tianshou_ppo.pt")
    print(f"mean return: {result.best_reward:.1f}")


if __name__ == "__main__":
    main()
