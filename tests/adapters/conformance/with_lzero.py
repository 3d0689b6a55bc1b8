from unittest import mock

import gymnasium
import numpy as np
import torch
from lzero.entry import train_muzero
from zoo.classic_control.cartpole.config.cartpole_muzero_config import create_config, main_config


def make_seeded(*args, make=gymnasium.make, **kwargs):
    """LightZero's CartPole never passes its seed on."""
    env = make(*args, **kwargs)
    env.reset(seed=np.random.randint(2**31))
    return env


@mock.patch("gymnasium.make", make_seeded)
def train():
    np.random.seed(0)
    main_config.exp_name, create_config.env_manager.type = "experiment", "base"
    main_config.env.update(collector_env_num=2, evaluator_env_num=1, n_evaluator_episode=1)
    # The search in C++ seeds itself from the clock.
    main_config.policy.update(collector_env_num=2, evaluator_env_num=1, n_episode=2, mcts_ctree=False)
    main_config.policy.update(num_simulations=2, batch_size=8, update_per_collect=4)
    main_config.policy.model.update(latent_state_dim=16)
    train_muzero([main_config, create_config], seed=0, max_train_iter=4)


def load():
    assert torch.load("experiment/ckpt/iteration_4.pth.tar", weights_only=False)["model"]
