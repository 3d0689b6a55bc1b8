"""The ranks compare settings, data, gradients and loops, and say what they find twice."""

import copy
import random
import re
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import hvdrl
from hvdrl.adapter import Session
from tests.support.models import (
    assert_distinct,
    assert_same_everywhere,
    mlp,
    of_rank,
    samples,
    warnings_of,
    weight,
)

pytestmark = pytest.mark.ranks(via=["mpi"], job=False)


class Agent:
    def __init__(self, horizon=5, epsilon=1.0, seed=0):
        self.net = mlp(2, 1)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01)
        self.gamma, self.shaping = 0.99, 0.0
        self.horizon, self.epsilon, self.seed = horizon, epsilon, seed
        self.episodes, self.started = 0, time.time()

    def fit(self, steps=1):
        for step in range(steps):
            self.episodes += hvdrl.rank()
            self.epsilon *= of_rank(0.9, 0.8)
            self.optimizer.zero_grad()
            self.net(samples(step, 2)).square().mean().backward()
            self.optimizer.step()


def assert_one_finding(pattern, function, *args, **options):
    said, again = warnings_of(function, *args, **options)
    assert len(said) == 1, said
    assert re.search(pattern, said[0], re.DOTALL), said
    assert len(again) == 1
    assert again[0].endswith(said[0])


def test_settings_that_differ_are_refused_unless_they_are_declared():
    def train(horizon):
        agent = Agent(horizon, seed=hvdrl.rank())
        Session.current().model.attach({"agent": agent})
        agent.fit(12)

    with pytest.raises(
        hvdrl.SyncError, match=r"settings:\n  agent.horizon: 0.5 on rank 0, 0.25 on rank 1\nDraw"
    ):
        hvdrl.distribute(train)(of_rank(0.5, 0.25))
    assert warnings_of(train, hvdrl.local(of_rank(0.125, 0.375))) == ([], [])


class Rows(Dataset):
    def __init__(self, rows):
        self.rows, self.scale = rows, 2

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index],)


DATASETS = {
    "subset": lambda data, chosen: Subset(TensorDataset(data), chosen.tolist()),
    "tensors": lambda data, chosen: TensorDataset(data[chosen]),
    "own": lambda data, chosen: Rows(data[chosen].numpy()),
    "list": lambda data, chosen: [(row,) for row in data[chosen]],
}


def train_on(kind, choose, declare=lambda dataset: dataset):
    data, net = samples(0, 2, rank=0, count=100), mlp(2, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for (x,) in DataLoader(declare(DATASETS[kind](data, choose())), batch_size=10):
        net(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", DATASETS)
def test_datasets_that_overlap(kind):
    overlapping = lambda: torch.arange(60) + 30 * hvdrl.rank()  # noqa: E731
    with pytest.raises(
        hvdrl.SyncError, match=r"test_audit.py:\d+: .* overlap without being equal: rank 1 has 50%"
    ):
        hvdrl.distribute(train_on)(kind, overlapping)
    assert warnings_of(train_on, kind, overlapping, hvdrl.local) == ([], [])
    assert warnings_of(train_on, kind, lambda: torch.arange(50) + 50 * hvdrl.rank()) == ([], [])


def test_a_prefill_that_all_ranks_share_is_no_fault():
    def train():
        env, prefill, agent = gym.make("Pendulum-v1"), samples(0, 2, rank=0, count=40), Agent()
        env.reset()
        replay = torch.cat([prefill, samples(1, 2)])
        for batch in DataLoader(replay[torch.randperm(44)], 4):
            agent.net(batch).square().mean().backward()
            agent.optimizer.step()

    assert warnings_of(train) == ([], [])


def test_a_split_by_hand_after_the_training_has_started():
    def train(declare):
        episodes, agent = [samples(number, 2, rank=0) for number in range(40)], Agent()
        Session.current().model.attach({"agent": agent})
        random.shuffle(episodes)
        training, held_out = declare(episodes[:30]), episodes[30:]
        agent.fit()
        return training, held_out

    with pytest.raises(hvdrl.SyncError, match="`training` on rank 1 overlaps `held_out` on rank 0"):
        hvdrl.distribute(train)(list)
    assert warnings_of(train, hvdrl.local) == ([], [])


def steps_on(batch_of, steps, average=lambda net: None):
    net = mlp(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        net(batch_of(step)).square().mean().backward()
        average(net)
        optimizer.step()


def test_identical_gradients_from_a_later_step_on():
    batch_of = lambda step: samples(step, 2, rank=0 if step >= 120 else None)  # noqa: E731
    assert_one_finding("same gradients at step 121 and on", steps_on, batch_of, 140)


def test_rollouts_that_a_seed_makes_identical():
    def train():
        net = mlp(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for iteration in range(6):
            torch.manual_seed(iteration)
            rollout = torch.randn(8, 2, dtype=torch.float64)
            for _ in range(2):
                optimizer.zero_grad()
                net(rollout).square().mean().backward()
                optimizer.step()
                rollout = rollout + torch.randn(1)

    assert_one_finding("Each time that training goes on", train)


def test_a_script_that_averages_its_gradients_itself():
    from mpi4py import MPI

    def average(net):
        for param in net.parameters():
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, param.grad.numpy())

    assert warnings_of(steps_on, lambda step: samples(step, 2), 120, average) == ([], [])


def ppo(agree, env=None):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=0.1)
    for iteration in range(4):
        for epoch in range(4):
            env and env.reset()
            (w * np.random.rand()).backward()
            optimizer.step()
            if agree(epoch == (iteration + hvdrl.rank()) % 2):
                break


def ppo_with_helpers(agree):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=0.1)

    def update(iteration):
        epoch = 0
        while epoch < 4:
            for _ in range(2):
                (w * np.random.rand()).backward()
                optimizer.step()
            if agree(epoch == (iteration + hvdrl.rank()) % 2):
                return
            epoch += 1

    [update(iteration) for iteration in range(4)]


@pytest.mark.parametrize("train", [ppo, ppo_with_helpers])
def test_a_break_on_a_ranks_own_statistic(train):
    assert_one_finding(r"leave the loop at \S+test_audit.py:\d+ .* hvdrl.any\(", train, bool)
    assert warnings_of(train, hvdrl.any) == ([], [])


def test_episodes_may_end_at_their_own_times():
    assert warnings_of(ppo, bool, gym.make("Pendulum-v1")) == ([], [])


def self_play(declare):
    agent = Agent()
    opponent = declare(copy.deepcopy(agent.net))
    agent.fit(2)
    opponent[0].weight.data.add_(of_rank(1, 2))
    agent.fit(30)
    hvdrl.assert_in_sync()
    return opponent


def test_an_opponent_that_is_overwritten_is_named_once():
    said, _ = warnings_of(self_play, lambda module: module, check_every=10)
    assert len(said) == 1
    assert re.search(r"No optimizer trains .*0\.weight.* hvdrl\.local\(\)", said[0])


def test_a_local_opponent_stays_each_ranks_own():
    assert_distinct(hvdrl.distribute(self_play, check_every=10)(hvdrl.local)[0].weight.tolist())


def test_a_frozen_network_that_each_rank_drew_is_named():
    def train():
        agent = Agent()
        with hvdrl.training():
            features = mlp(2, 3)
            agent.fit(10)
        assert_same_everywhere(features)

    said, _ = warnings_of(train)
    assert [text.partition(",")[0] for text in said] == ["No optimizer trains features.0.weight"]


def test_a_copy_that_is_loaded_from_its_source_is_not_named():
    def train():
        torch.manual_seed(hvdrl.rank())
        acting = mlp(2, 1)
        torch.manual_seed(hvdrl.rank() * 7)
        agent = Agent()
        acting.load_state_dict(agent.net.state_dict())
        agent.fit(10)

    assert warnings_of(train) == ([], [])


def test_rounding_is_not_named():
    def train():
        agent = Agent()
        frozen = copy.deepcopy(agent.net)
        agent.fit(2)
        frozen[0].weight.data *= 1 + 1e-6 * hvdrl.rank()
        agent.fit(8)
        assert_same_everywhere(frozen)

    assert warnings_of(train) == ([], [])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.ranks(via=["mpi"])
def test_a_local_model_with_an_optimizer_of_its_own(late):
    agent, probe = Agent(), mlp(2, 1)
    optimizer = torch.optim.SGD((probe if late else hvdrl.local(probe)).parameters(), lr=0.1)
    hvdrl.local(optimizer)
    for step in range(12):
        agent.fit()
        for _ in range(1 + hvdrl.rank()):
            probe(samples(step, 2)).sum().backward()
            torch.nn.utils.clip_grad_norm_(probe.parameters(), 1)
            optimizer.step()
    hvdrl.assert_in_sync()
    assert_same_everywhere(agent.net)
    assert_distinct(probe[0].weight.tolist())


@pytest.mark.ranks(via=["mpi"])
def test_one_optimizer_cannot_train_both_kinds():
    net = mlp(2, 2, 1)
    hvdrl.local(net[0])
    with pytest.raises(
        hvdrl.UnsupportedError, match=r"trains both parameters that were passed to hvdrl.local"
    ):
        torch.optim.SGD(net.parameters())
