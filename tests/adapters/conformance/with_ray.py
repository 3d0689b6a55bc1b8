import os

from ray.rllib.algorithms import PPOConfig
from ray.rllib.core.rl_module import RLModule


def train():
    config = PPOConfig().environment("CartPole-v1").rl_module(model_config={"fcnet_hiddens": [8]})
    config.debugging(seed=0).env_runners(num_env_runners=0)
    algorithm = config.training(train_batch_size_per_learner=32, minibatch_size=16, num_epochs=2).build_algo()
    algorithm.train()
    algorithm.save_to_path(os.path.abspath("agent"))
    algorithm.stop()


def load():
    module = os.path.abspath("agent/learner_group/learner/rl_module/default_policy")
    assert RLModule.from_checkpoint(module).get_state()
