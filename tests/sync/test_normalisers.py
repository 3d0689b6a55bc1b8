"""Normalisers are merged exactly: under other names, in workers, and after they have been loaded."""

import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import hvdrl
from hvdrl.sync import normalisers
from hvdrl.sync.normalisers import Moments
from tests.support.models import assert_agreed, of_rank, weight

on_ranks = pytest.mark.ranks(via=["mpi"])


def moments(values):
    return Moments(*map(np.asarray, (float(len(values)), np.mean(values), np.var(values))))


def joined(count, mean, var, values):
    total = count + len(values)
    new = (count * mean + sum(values)) / total
    return total, new, (count * (var + (mean - new) ** 2) + sum((v - new) ** 2 for v in values)) / total


class Usual:
    def __init__(self):
        self.count, self.mean, self.var = 0, 0.0, 0.0

    def update(self, values):
        self.count, self.mean, self.var = joined(self.count, self.mean, self.var, values)

    def read(self):
        return self.count, self.mean, self.var


class Buffers(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.names = names
        for name in names:
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def update(self, values):
        count, mean, var = joined(*self.read()[:3], values)
        for name, value in zip(self.names, (count, mean, var, var**0.5), strict=False):
            getattr(self, name).fill_(value)

    def read(self):
        return [getattr(self, name).item() for name in self.names]


class Welford:
    def __init__(self):
        self._n, self._M, self._S = 0, np.zeros(()), np.zeros(())

    def update(self, values):
        self._n, self._M, var = joined(*self.read(), values)
        self._S = var * self._n

    def read(self):
        return self._n, float(self._M), float(self._S) / max(self._n, 1)


class Sums:
    def __init__(self):
        self.total_count, self.total_sum, self.total_sumsq = 0, 0.0, 0.0

    def update(self, values):
        self.total_count += len(values)
        self.total_sum += sum(values)
        self.total_sumsq += sum(value**2 for value in values)

    def read(self):
        mean = self.total_sum / self.total_count
        return self.total_count, mean, self.total_sumsq / self.total_count - mean**2


KINDS = {
    "skrl": lambda: Buffers("current_count", "running_mean", "running_variance"),
    "rsl_rl": lambda: Buffers("count", "_mean", "_var", "_std"),
    "welford": Welford,
    "sums": Sums,
}


def step(optimizer):
    (optimizer.param_groups[0]["params"][0] * hvdrl.rank()).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", KINDS)
@on_ranks
def test_other_names(kind):
    found, optimizer = KINDS[kind](), torch.optim.SGD([weight(0.0)])
    found.update(of_rank([0, 2], [10, 12, 14]))
    step(optimizer)
    for _ in range(2):
        hvdrl.assert_in_sync()
        assert list(found.read()) == pytest.approx([5, 7.6, 31.04, 31.04**0.5][: len(found.read())])


def test_what_only_looks_like_one():
    class Search:
        def __init__(self):
            self.n, self.mean, self.var = 6, np.zeros(6), np.ones(6)

        def update(self): ...

    assert [normalisers.is_normaliser(thing) for thing in (Search(), nn.BatchNorm1d(2))] == [False, False]


@pytest.mark.parametrize("how", ["before", "assigned", "unpickled", "state_dict", "in_training"])
@on_ranks
def test_a_loaded_history_counts_once(how):
    history = list(range(1000))
    make = KINDS["skrl"] if how == "state_dict" else Usual
    saved = make()
    saved.update(history)
    found = pickle.loads(pickle.dumps(saved)) if how == "before" else make()
    optimizer = torch.optim.SGD([weight(0.0)])
    gym.make("Pendulum-v1").reset()
    if how == "in_training":
        step(optimizer)
    if how == "state_dict":
        found.load_state_dict(saved.state_dict())
    elif how == "unpickled":
        found = pickle.loads(pickle.dumps(saved))
    elif how != "before":
        vars(found).update(vars(saved))
    found.update(of_rank([0, 2], [10, 12, 14]))
    step(optimizer)
    hvdrl.assert_in_sync()
    assert list(found.read()) == pytest.approx(np.array(moments([*history, 0, 2, 10, 12, 14])))
    assert saved.read()[0] == 1000


@pytest.mark.parametrize("seed", range(20))
def test_merging_from_bases_of_different_ages(seed):
    draw = random.Random(seed)
    common, later, *own = ([draw.gauss(3, 2) for _ in range(draw.randint(1, 9))] for _ in range(5))
    bases = [common, common + later, common + later]
    ranks = [moments(base + added) for base, added in zip(bases, own, strict=True)]
    merged = normalisers.merge_since([moments(base) for base in bases], ranks)
    assert np.allclose(merged, moments(common + later + own[0] + own[1] + own[2]))


@on_ranks
def test_normalisers_in_workers():
    def make():
        return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))

    kinds = gym.vector.SyncVectorEnv([make] * 2), gym.vector.AsyncVectorEnv([make] * 2, context="fork")
    optimizer = torch.optim.SGD([weight(0.0)])
    for envs in kinds:
        envs.set_attr("np_random", [np.random.RandomState(hvdrl.rank()) for _ in range(2)])
        envs.reset()
    for _ in range(12):
        for envs in kinds:
            envs.step(np.array([[0.5], [-1.0]]))
        step(optimizer)
    hvdrl.assert_in_sync()
    here, there = ([[rms.count, *rms.mean, *rms.var] for rms in envs.get_attr("obs_rms")] for envs in kinds)
    kinds[1].close()
    assert_agreed(there)
    assert [round(row[0]) for row in there] == [26, 26]
    assert np.allclose(here, there)
