"""Together means all of chance, and so does apart."""

import copy
import gc
import multiprocessing
import os
import pickle
import pickletools
import random
import secrets
import tempfile
import uuid
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from sklearn.model_selection import KFold, train_test_split
from torch.utils.data import DistributedSampler, random_split

import hvdrl
from tests.support.models import assert_agreed, assert_distinct, weight

pytestmark = pytest.mark.ranks(2, 3, via=["mpi"])


def start_training():
    """As a plain script's first use of an environment does."""
    optimizer = torch.optim.SGD([weight(0.0)])
    gym.make("Pendulum-v1").reset()
    return optimizer


def by_chance():
    return [
        uuid.uuid4(),
        uuid.uuid1(),
        secrets.token_hex(),
        os.urandom(8),
        random.SystemRandom().random(),
        random.Random().random(),
        np.random.default_rng().random(),
        np.random.RandomState().rand(),
        np.random.Generator(np.random.PCG64()).random(),
        np.random.SeedSequence().entropy,
        torch.Generator().seed(),
        torch.seed(),
    ]


def test_what_has_no_seed():
    if hvdrl.is_main():
        by_chance()
    first, second = by_chance(), by_chance()
    assert_agreed([first, second])
    assert [a for a, b in zip(first, second, strict=True) if a == b] == []
    assert (first[0].version, first[1].version) == (4, 1)
    with tempfile.NamedTemporaryFile() as file:
        assert_distinct(file.name)
    start_training()
    for value in by_chance():
        assert_distinct(value)


def seeded():
    again = np.random.RandomState(1)
    again.seed(3)
    generators = [np.random.RandomState(3), again, np.random.Generator(np.random.Philox(3))]
    generators += [torch.Generator().manual_seed(3), torch.Generator()]
    return [*generators, copy.deepcopy(generators[3])]


def draw(generator):
    return (
        torch.rand(1, generator=generator).item()
        if isinstance(generator, torch.Generator)
        else generator.random()
    )


def test_what_has_a_seed():
    plain = hvdrl.main_only(lambda: [draw(generator) for generator in seeded()])()
    before = seeded()
    start_training()
    for generators in (before, seeded()):
        drawn = [draw(generator) for generator in generators]
        assert hvdrl.gather(drawn)[0] == plain
        for value in drawn:
            assert_distinct(value)


@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_torch_generator_that_is_older_than_the_job():
    generator = torch.Generator().manual_seed(3)

    @hvdrl.distribute
    def train():
        optimizer = start_training()
        assert_distinct(draw(generator))
        optimizer.step()

    train()
    assert_agreed(draw(generator))


def test_seeds_that_differ_by_rank_are_left_as_they_are():
    def seeded_with(seed):
        return torch.Generator().manual_seed(seed)

    own = 5 + hvdrl.rank()
    wanted, early = draw(torch._C.Generator().manual_seed(own)), seeded_with(own)
    alike = seeded_with(4)
    optimizer = start_training()
    for turn in range(3):
        generators = [
            seeded_with(own + 100 * turn),
            seeded_with(turn),
        ]
        optimizer.step()
        assert draw(generators[0]) == draw(torch._C.Generator().manual_seed(own + 100 * turn))
        assert_distinct(draw(generators[1]))
        assert_distinct(draw(alike))
    assert draw(early) == wanted
    sampler = DistributedSampler(range(12), hvdrl.size(), hvdrl.rank())
    assert sorted(index for own in hvdrl.gather(list(sampler)) for index in own) == list(range(12))


def test_a_seed_that_is_given_again_names_a_task():
    env, level = gym.make("Pendulum-v1"), gym.make("Pendulum-v1").reset(seed=7)[0].tolist()
    optimizer = start_training()
    assert_distinct(env.reset(seed=7)[0])
    for episode in range(3):
        assert env.reset(seed=7)[0].tolist() == level
        assert_distinct(env.reset(seed=episode)[0])
        np.random.seed(3)
        assert len(set(hvdrl.gather(np.random.rand()))) == (1 if episode else hvdrl.size())
        optimizer.step()
        assert_distinct(np.random.rand())


@pytest.mark.ranks(via=["mpi"])
def test_the_heap_is_searched_once_and_never_in_a_worker(monkeypatch):
    searches, search = multiprocessing.Value("i"), gc.get_objects

    def counted():
        searches.value += 1
        return search()

    monkeypatch.setattr(gc, "get_objects", counted)
    envs = gym.vector.AsyncVectorEnv([Market], context="fork")
    for _ in range(3):
        copied = copy.deepcopy(np.random.default_rng(0))
        with hvdrl.training():
            assert_distinct(copied.random())
            assert_distinct(envs.reset()[0])
    envs.close()
    assert searches.value == 1


def splits():
    items = list(range(20))
    return [
        random_split(items, [15, 5])[1].indices,
        random_split(items, [15, 5])[1].indices,
        random_split(items, [15, 5], generator=torch.Generator().manual_seed(42))[1].indices,
        train_test_split(items)[1],
        train_test_split(items, random_state=0)[1],
        train_test_split(items, random_state=np.random.RandomState(1))[1],
    ]


def test_known_splitters_draw_alike_in_a_training():
    def seed():
        torch.manual_seed(0)
        np.random.seed(0)

    seed()
    plain = splits()
    start_training()
    seed()
    assert splits() == plain
    assert_distinct([torch.rand(1), np.random.rand()])
    later = splits()
    assert_agreed([later, [test.tolist() for _, test in KFold(4, shuffle=True).split(range(20))]])
    assert [later[place] == plain[place] for place in (0, 2, 3, 4)] == [False, True, False, True]


@pytest.mark.ranks(via=["mpi"])
def test_the_stand_ins_pass_for_the_real_things():
    generators = [np.random.default_rng(0), np.random.RandomState(0), torch.Generator().manual_seed(0)]
    saved = pickle.dumps([generators, torch.default_generator]) + cloudpickle.dumps(generators)
    assert [text for _, text, _ in pickletools.genops(saved) if "hvdrl" in str(text)] == []
    assert b"hvdrl" not in saved
    assert list(map(draw, pickle.loads(saved)[0])) == list(map(draw, generators))
    assert isinstance(torch.default_generator, torch.Generator)
    assert isinstance(np.random.mtrand._rand, np.random.RandomState)
    module = torch
    assert cloudpickle.loads(cloudpickle.dumps(lambda: module.rand(2).shape))() == (2,)
    compiled = torch.compile(lambda x: x + torch.rand(2).floor(), backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [1, 1]


class Market(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (4,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.generators = np.random.default_rng(5), random.Random(5), torch.Generator().manual_seed(5)
        np.random.seed(5)

    def reset(self, seed=None, options=None):
        return np.array([*map(draw, self.generators), np.random.rand()]), {}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.ranks(via=["mpi"], job=False)
def test_generators_that_an_environment_made_in_a_worker(late):
    make = partial(gym.vector.AsyncVectorEnv, [Market], context="fork")
    older = None if late else make()

    @hvdrl.distribute
    def train():
        envs = older or make()
        assert_agreed(envs.reset()[0].tolist())
        optimizer = start_training()
        for value in envs.reset()[0][0]:
            assert_distinct(value)
        envs.close()
        optimizer.step()

    train()


def serve(pipe):
    env = Market()
    while pipe.recv():
        pipe.send(env.reset()[0].tolist())


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
@pytest.mark.ranks(via=["mpi"])
def test_a_worker_of_the_scripts_own(context):
    pipe, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context(context).Process(target=serve, args=(theirs,))
    worker.start()
    pipe.send(True)
    assert_agreed(pipe.recv())
    start_training()
    pipe.send(True)
    for value in pipe.recv():
        assert_distinct(value)
    pipe.send(False)
    worker.join()


def train_in_child(net, own):
    optimizer = torch.optim.SGD((hvdrl.local(net) if own else net).parameters(), lr=1)
    net.bias.sum().backward()
    optimizer.step()


@pytest.mark.ranks(via=["mpi"])
def test_a_child_may_train_only_what_is_its_own():
    net = torch.nn.Linear(1, 1).share_memory()
    before = net.bias.item()

    def run(own):
        child = multiprocessing.get_context("fork").Process(target=train_in_child, args=(net, own))
        child.start()
        child.join()

    run(own=True)
    assert net.bias.item() == pytest.approx(before - 1)
    with pytest.raises(hvdrl.UnsupportedError, match="stepped in a child process"):
        run(own=False)
    assert net.bias.item() == pytest.approx(before - 1)
