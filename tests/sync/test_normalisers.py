"""Normalisers are merged exactly: whatever their names, in workers, and after they have been loaded."""

import pickle
import random
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import hvdrl
from hvdrl.comm import world
from hvdrl.sync import normalisers, roles
from hvdrl.sync.normalisers import Moments
from tests.support.models import assert_agreed, of_rank, samples, weight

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


@pytest.mark.parametrize("kind", [*KINDS, "usual"])
@pytest.mark.ranks(2, 3, via=["mpi", "horovod"])
def test_every_step_has_the_exact_moments_of_all_ranks_under_one_header(kind):
    found, seen, headers = KINDS.get(kind, Usual)(), [], []
    optimizer = torch.optim.SGD([weight(0.0)])
    with hvdrl.training():
        for turn in range(30):
            ranks = [
                (samples(turn, 1, rank, 3 + rank)[:, 0] * 1.5 + 5 * rank).tolist()
                for rank in range(hvdrl.size())
            ]
            if turn % 3 != 2:
                found.update(of_rank(*ranks))
                seen += [value for rank in ranks for value in rank]
            before = world.group().rounds()
            step(optimizer)
            headers.append(world.group().rounds() - before)
            expected = [len(seen), np.mean(seen), np.var(seen), np.std(seen)]
            assert list(found.read()) == pytest.approx(expected[: len(found.read())])
            assert_agreed(found.read())
    assert headers[16:] == [1] * 14


@on_ranks
def test_samples_that_all_ranks_take_count_once_and_a_reset_starts_again():
    found, optimizer = Usual(), torch.optim.SGD([weight(0.0)])
    with hvdrl.training():
        for turn in range(20):
            found.update([of_rank(1.0, 3.0)] if turn < 18 else [2.0])
            step(optimizer)
        assert found.read() == pytest.approx((38, 2, 36 / 38))
        found.count, found.mean, found.var = 1, of_rank(10.0, 20.0), 0.0
        step(optimizer)
        assert found.read() == pytest.approx((2, 15, 25))


def recipe(first, second):
    class Unnamed:
        def __init__(self):
            self.a, self.b, self.c, self.limit = 0, np.zeros(2), np.zeros(2), 10.0

        def f(self, rows):
            self.rows = [*getattr(self, "rows", []), *rows]
            self.a, self.b, self.c = len(self.rows), first(np.array(self.rows)), second(np.array(self.rows))

    return Unnamed()


FIRST = {"mean": lambda x: x.mean(0), "sum": lambda x: x.sum(0)}
SECOND = {
    "var": lambda x: x.var(0),
    "m2": lambda x: x.var(0) * len(x),
    "sumsq": lambda x: np.square(x).sum(0),
    "meansq": lambda x: np.square(x).mean(0),
    "std": lambda x: x.std(0),
    "sample_var": lambda x: x.var(0, ddof=1),
    None: lambda x: x.max(0),
}


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("second", SECOND)
def test_roles_follow_from_one_call_and_not_from_names(first, second, size):
    draw, found = np.random.default_rng(size), recipe(FIRST[first], SECOND[second])
    found.f(draw.normal(3, 2, (7, 2)))
    before, rows = roles.snapshot(found), draw.normal(6, 2, (size, 2))
    found.f(rows)
    assert roles.is_candidate(found)
    assert roles.learn(before, roles.snapshot(found), [rows]) == (
        second and {"a": "count", "b": first, "c": second}
    )


def test_what_only_looks_like_one():
    search = types.SimpleNamespace(n=6, mean=np.zeros(6), var=np.ones(6))
    assert [normalisers.is_normaliser(thing) for thing in (search, nn.BatchNorm1d(2))] == [False, False]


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


class Scaling(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.rewards = Sums()

    def step(self, action):
        result = super().step(action)
        self.rewards.update([float(result[1])])
        return result


@on_ranks
def test_a_workers_normaliser_under_other_names():
    envs = gym.vector.AsyncVectorEnv([Scaling], context="fork")
    optimizer, rewards = torch.optim.SGD([weight(0.0)]), []
    envs.reset()
    for _ in range(12):
        rewards.append(envs.step(np.array([[0.5]]))[1].item())
        step(optimizer)
    hvdrl.assert_in_sync()
    (found,) = envs.get_attr("rewards")
    envs.close()
    assert list(found.read()) == pytest.approx(np.array(moments(np.ravel(hvdrl.gather(rewards)))))
