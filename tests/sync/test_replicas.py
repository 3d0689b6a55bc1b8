"""Discovery and the replica check: what is made equal, and what raises."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import hvdrl
from hvdrl.sync.walk import visit
from tests.support.models import assert_same_everywhere, mlp, of_rank, samples, warns_on_main, weight

pytestmark = pytest.mark.ranks


class RunningMeanStd:
    def __init__(self):
        self.count, self.mean, self.var = 0, 0.0, 0.0

    def update(self, values):
        for value in values:
            self.count += 1
            delta = value - self.mean
            self.mean += delta / self.count
            self.var += (delta * (value - self.mean) - self.var) / self.count


def fit(net, optimizer, steps=1):
    for step in range(steps):
        optimizer.zero_grad()
        net(samples(step, 2)).square().mean().backward()
        optimizer.step()


def test_everything_is_sent_before_the_first_rollout():
    torch.manual_seed(hvdrl.rank())
    critic, frozen = mlp(2, 4, 1), mlp(2, 2).requires_grad_(False)
    target = copy.deepcopy(critic)
    log_alpha = torch.randn(1, requires_grad=True)
    optimizers = [torch.optim.Adam(critic.parameters()), torch.optim.Adam([log_alpha])]
    for thing in (critic, target, frozen, optimizers[1].param_groups[0]["params"]):
        assert_same_everywhere(thing)


def test_modules_built_late_are_sent():
    net = mlp(2, 1)
    optimizer = torch.optim.Adam(net.parameters())
    target = mlp(2, 1)
    fit(net, optimizer)
    assert_same_everywhere(target)
    head = mlp(2, 1)
    fit(head, torch.optim.Adam(head.parameters()))
    assert_same_everywhere(head)


def test_a_module_that_gains_parts_after_its_first_optimizer():
    agent = nn.Module()
    agent.actor = mlp(2, 1)
    optimizers = [torch.optim.SGD(agent.actor.parameters())]
    agent.critic = nn.ParameterList([torch.randn(2)])
    optimizers.append(torch.optim.SGD(agent.critic.parameters()))
    assert_same_everywhere(agent)


def test_a_module_that_one_rank_builds_is_its_own():
    helper = mlp(5, 5) if hvdrl.rank() else None
    net = mlp(2, 1)
    fit(net, torch.optim.Adam(net.parameters()), steps=12)
    assert_same_everywhere(net)
    assert (helper is None) == hvdrl.is_main()


def test_a_layer_reset_during_training_is_sent():
    net = mlp(2, 1)
    optimizer = torch.optim.Adam(net.parameters())
    with warns_on_main("initialised after its optimizer was built"):
        for _ in range(2):
            net[0].reset_parameters()
            fit(net, optimizer)
    assert_same_everywhere(net)


def test_a_wider_network_on_one_rank():
    critic = mlp(2, of_rank(4, 8), 1)
    shapes = r"critic\.0\.weight: \(4, 2\) float64 on rank 0, \(8, 2\) float64 on rank 1"
    with pytest.raises(hvdrl.SyncError, match=shapes):
        torch.optim.Adam(critic.parameters())


@pytest.mark.ranks(job=False)
@pytest.mark.parametrize(("steps", "when"), [(30, "after step 20"), (2, "at the end of the job")])
def test_optimizer_state_that_is_changed_by_hand_is_named(steps, when):
    actor = mlp(2, 4, 1)

    @hvdrl.distribute(check_every=20)
    def train():
        optimizer = torch.optim.Adam(actor.parameters(), lr=0.0)
        fit(actor, optimizer, steps=12)
        if hvdrl.rank():
            optimizer.state[actor[2].weight]["exp_avg"][0, 1] += 1e-12
        fit(actor, optimizer, steps)
        kept.append(optimizer)

    kept = []
    with pytest.raises(hvdrl.SyncError, match=rf"optimizer.*state: differs .* rank 1\nThis was found {when}"):
        train()


def test_a_copy_of_a_network_with_batch_norm_is_equal_too():
    net = nn.Sequential(mlp(2, 4), nn.BatchNorm1d(4, dtype=torch.float64))
    target = copy.deepcopy(net)
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(3):
        fit(net, optimizer, steps=2)
        target.load_state_dict(net.state_dict())
        assert_same_everywhere(target)


def test_normalisers_are_merged_once():
    agent = hvdrl.distribute(types.SimpleNamespace(net=mlp(2, 1), statistics=RunningMeanStd()))
    found = agent.statistics
    found.update(of_rank([0, 2], [10, 12, 14]))
    for _ in range(2):
        hvdrl.assert_in_sync()
        assert (found.mean, found.var, found.count) == pytest.approx((7.6, 31.04, 5))
    found.update(of_rank([3], [-20, 1]))
    hvdrl.assert_in_sync()
    everything = np.array([0, 2, 10, 12, 14, 3, -20, 1])
    assert (found.mean, found.var, found.count) == pytest.approx((everything.mean(), everything.var(), 8))


def test_a_normaliser_in_a_local_variable_is_found():
    statistics, w = RunningMeanStd(), weight(0.0)
    optimizer = torch.optim.SGD([w])
    statistics.update(of_rank([0, 2], [10, 12, 14]))
    (w * hvdrl.rank()).sum().backward()
    optimizer.step()
    hvdrl.assert_in_sync()
    assert (statistics.mean, statistics.var, statistics.count) == pytest.approx((7.6, 31.04, 5))


@pytest.mark.ranks(job=False)
def test_an_agent_built_before_the_job_is_found():
    torch.manual_seed(hvdrl.rank())
    net = mlp(2, 1)
    agent = types.SimpleNamespace(
        net=net, target=copy.deepcopy(net), optimizer=torch.optim.Adam(net.parameters())
    )

    @hvdrl.distribute
    def train(agent):
        assert_same_everywhere(agent.target)
        fit(agent.net, agent.optimizer)
        assert_same_everywhere(agent.net)

    train(agent)


@pytest.mark.ranks(job=False)
@pytest.mark.filterwarnings("error::hvdrl.HvdrlWarning")
def test_a_job_without_a_step_says_so_unless_it_only_predicts():
    hvdrl.distribute(lambda: mlp(2, 1)(samples(0, 2)))()
    with warns_on_main("No optimizer stepped in this job"):
        hvdrl.distribute(lambda: mlp(2, 1)(samples(0, 2)).sum().backward())()


def test_the_search_for_models_does_not_grow_with_stored_episodes():
    def visited(count):
        episodes = [[(torch.zeros(2), {"reward": torch.zeros(1)}) for _ in range(20)] for _ in range(count)]
        return list(visit([("episodes", episodes), ("agents", [{"net": mlp(1, 1)} for _ in range(9)])]))

    assert visited(500) == visited(10)
    assert "agents[8]['net']" in visited(10)
