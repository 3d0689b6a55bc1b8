import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net


def build():
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=gym.spaces.Discrete(2))
    return DQN(policy=policy, optim=AdamOptimizerFactory(), target_update_freq=2)


def train():
    np.random.seed(0)
    torch.manual_seed(0)
    algorithm, envs = build(), DummyVectorEnv([lambda: gym.make("CartPole-v1")] * 2)
    envs.seed(0)
    collector = Collector(algorithm, envs, VectorReplayBuffer(100, 2))
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=20,
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.3,
            batch_size=4,
        )
    )
    torch.save(algorithm.state_dict(), "agent.pt")


def load():
    build().load_state_dict(torch.load("agent.pt"))
