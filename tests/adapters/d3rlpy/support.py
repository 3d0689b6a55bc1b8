"""Small d3rlpy datasets and agents."""

import d3rlpy
import gymnasium as gym
import numpy as np
from d3rlpy.logging import NoopAdapterFactory

from tests.support.models import assert_same_everywhere

QUIET = {"logger_adapter": NoopAdapterFactory(), "show_progress": False}


def record(count=12, seed=0, task="Pendulum-v1"):
    """Episodes of uneven length from a random policy. They are the same on every rank, at any time."""
    env, episodes = gym.make(task), []
    env.unwrapped.np_random = np.random.Generator(np.random.PCG64(seed))
    draw = env.unwrapped.np_random
    for number in range(count):
        rows, observation = [], env.reset()[0]
        for _ in range(5 + number * 7 % 11):
            discrete = isinstance(env.action_space, gym.spaces.Discrete)
            action = draw.integers(env.action_space.n) if discrete else draw.uniform(-1, 1, 1).astype("f")
            following, reward, terminated, *_ = env.step(action)
            rows.append((observation, np.reshape(action, 1), np.float32([reward])))
            observation = following
            if terminated:
                break
        episodes.append(d3rlpy.dataset.Episode(*map(np.array, zip(*rows, strict=True)), number % 2 == 0))
    return episodes


def buffer(episodes=None, **options):
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes or record(), **options)


def create(name, **settings):
    config = getattr(d3rlpy.algos, f"{name}Config")
    encoders = [field for field in config.__dataclass_fields__ if field.endswith("encoder_factory")]
    small = dict.fromkeys(encoders, d3rlpy.models.VectorEncoderFactory([16]))
    return config(**{"batch_size": 8, **small, **settings}).create()


def tensors(algo):
    """Every network, targets and temperatures included, and each optimizer's state."""
    found = {}
    for name, part in vars(algo.impl.modules).items():
        if hasattr(part, "optim"):
            for index, state in part.optim.state_dict()["state"].items():
                found |= {f"{name}.{index}.{key}": value for key, value in state.items()}
        elif hasattr(part, "state_dict"):
            found |= {f"{name}.{key}": value for key, value in part.state_dict().items()}
    return {name: value.clone() for name, value in found.items()}


def compare_ranks(algo, epoch=0, step=0):
    assert_same_everywhere(tensors(algo))


def spy_on_batches(algo):
    """Returns the list to which each batch is added."""
    batches, update = [], algo.update
    algo.update = lambda batch: (batches.append(batch), update(batch))[1]
    return batches
