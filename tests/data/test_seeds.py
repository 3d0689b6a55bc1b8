"""Outside a training every rank draws the same numbers, and inside one its own."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch

import hvdrl
from hvdrl.data.streams import derive
from tests.support.models import assert_agreed, assert_distinct, assert_same_everywhere, mlp, weight


def start_training():
    """As a plain script's first use of an environment does."""
    optimizer = torch.optim.SGD([weight(0.0)])
    gym.make("Pendulum-v1").reset()
    return optimizer


def draw_globals():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def test_derived_seeds_do_not_collide_with_a_vector_environments():
    seeds = [derive(seed, rank) for seed in range(100) for rank in range(1, 9)]
    assert len({*seeds, *range(200)}) == len(seeds) + 200


@pytest.mark.ranks(job=False)
def test_a_script_that_seeds_itself():
    @hvdrl.distribute
    def train():
        torch.manual_seed(1)
        net = mlp(3, 1)
        optimizer = torch.optim.SGD(net.parameters())
        env = gym.make("Pendulum-v1")
        env.action_space.seed(1)
        trajectory = [env.reset(seed=1)[0], env.action_space.sample(), torch.randn(1)]
        assert_same_everywhere(net)
        optimizer.step()
        return [item.tolist() for item in trajectory]

    first = train()
    for part in first:
        assert_distinct(part)
    assert train() == first
    assert hvdrl.gather(first[0])[0] == gym.make("Pendulum-v1").reset(seed=1)[0].tolist()


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.ranks(2, 3)
def test_a_split_before_training_is_shared_and_later_samples_are_not(seed):
    if seed:
        np.random.seed(seed)
        torch.manual_seed(seed)
        random.seed(seed)
    rng, env = np.random.default_rng(seed), gym.make("Pendulum-v1")
    own = random.Random(3)
    recorded = [env.reset(seed=seed)[0].tolist(), env.action_space.sample().tolist()]
    split = [list(part) for part in torch.utils.data.random_split(range(20), [15, 5])]
    assert_agreed([recorded, split, rng.random(), own.random(), draw_globals()])
    start_training()
    later = [*draw_globals(), rng.random(), own.random(), env.reset()[0], env.action_space.sample()]
    for value in later:
        assert_distinct(value)


@pytest.mark.ranks
def test_seeding_after_training_has_started():
    plain = np.random.RandomState(7).rand()
    start_training()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(7)
    drawn = [*draw_globals(), np.random.default_rng(7).random(), np.random.default_rng([7, 8]).random()]
    for value in drawn:
        assert_distinct(value)
    assert hvdrl.gather(drawn[1])[0] == plain
    generator = np.random.default_rng(7)
    assert np.random.default_rng(generator) is generator


@pytest.mark.ranks
def test_same_random():
    rng = np.random.default_rng(0)
    start_training()
    with hvdrl.same_random():
        assert_agreed([draw_globals(), rng.random(), gym.make("Pendulum-v1").reset(seed=3)[0].tolist()])
    for value in (*draw_globals(), rng.random()):
        assert_distinct(value)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.ranks(via=["mpi", "horovod", "gloo"])
def test_no_two_copies_of_a_vector_environment_are_alike(mode, early):
    envs = gym.make_vec("Pendulum-v1", 2, vectorization_mode=mode)
    if early:
        assert_agreed(envs.reset(seed=1)[0].tolist())
    start_training()
    observations = envs.reset(seed=None if early else 1)[0]
    envs.close()
    assert len({tuple(row) for rows in hvdrl.gather(observations.tolist()) for row in rows}) == 4
