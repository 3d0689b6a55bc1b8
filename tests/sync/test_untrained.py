"""State outside the optimizers: what accumulates is merged as the ranks train, and the rest stays each rank's own."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import hvdrl
from hvdrl.comm import world
from tests.support.models import (
    assert_agreed,
    assert_distinct,
    assert_same_everywhere,
    joined,
    mlp,
    of_rank,
    samples,
    warnings_of,
)

pytestmark = pytest.mark.filterwarnings("error::hvdrl.HvdrlWarning")
on_ranks = pytest.mark.ranks(2, 3, via=["mpi"])
on_two = pytest.mark.ranks(via=["mpi"])


def steps(count, before=lambda step: None, env=None):
    """Yields after each step of a small training, which calls `before` first."""
    net = mlp(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with hvdrl.training():
        env and env.reset()
        for step in range(count):
            before(step)
            optimizer.zero_grad()
            net(samples(step, 2)).square().mean().backward()
            optimizer.step()
            yield step


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"])
def test_batch_norm_has_the_mean_of_all_samples_after_each_step_under_one_header():
    net = nn.Sequential(nn.BatchNorm1d(2, dtype=torch.float64), mlp(2, 1))
    optimizer, expected, headers = torch.optim.SGD(net.parameters(), lr=0.01), torch.zeros(2).double(), []
    for step in range(30):
        before = world.group().rounds()
        optimizer.zero_grad()
        net(samples(step, 2)).square().mean().backward()
        optimizer.step()
        headers.append(world.group().rounds() - before)
        assert_same_everywhere(net)
        torch.testing.assert_close(net[0].running_mean, expected.lerp_(joined(step, 2).mean(0), 0.1))
    assert headers[16:] == [1] * 14


@on_ranks
@pytest.mark.parametrize("how", ["in place", "data", "assigned", "frozen parameter"])
def test_a_moving_average_in_a_module(how):
    scale, expected = holding(level=torch.zeros(()).double()), 0.0
    if how == "frozen parameter":
        scale.level = nn.Parameter(scale.level, requires_grad=False)

    def update(step):
        new = 0.99 * scale.level + 0.01 * (samples(step, 1).mean() + of_rank(0, 10, 20))
        if how == "assigned":
            scale.level = new
        else:
            (scale.level.data if how == "data" else scale.level).copy_(new)

    for step in steps(30, update):
        expected = 0.99 * expected + 0.01 * (joined(step, 1).mean().item() + 5 * (hvdrl.size() - 1))
        if step >= 7:
            assert hvdrl.gather(scale.level.item()) == pytest.approx([expected] * hvdrl.size())


@on_two
def test_a_codebook_that_starts_from_each_ranks_batch_learns_the_clusters():
    torch.manual_seed(0)
    centres, book = torch.tensor([[-5.0, 0], [5, 0], [0, 5]]), holding(codes=torch.zeros(3, 2))

    def update(step):
        states = centres.repeat(8, 1) + torch.randn(24, 2) * 0.3 + of_rank(-1, 1)
        if step == 0:
            book.codes.copy_(states[:3])
        nearest = torch.cdist(states, book.codes).argmin(1)
        for code in nearest.unique():
            book.codes[code].lerp_(states[nearest == code].mean(0), 0.1)

    for step in steps(60, update):
        if step >= 15:
            assert_same_everywhere(book)
    torch.testing.assert_close(book.codes, centres, rtol=0, atol=0.15)


class Visits:
    def __init__(self, table):
        self.table = table


@on_two
@pytest.mark.parametrize(
    "make",
    [
        lambda: holding(table=torch.zeros(4)),
        lambda: holding(table=torch.zeros(4, dtype=torch.long)),
        lambda: Visits(np.zeros(4, int)),
    ],
    ids=["floats", "whole numbers", "an array"],
)
def test_visit_counts_hold_every_ranks_states(make):
    visits = make()

    def visit(step):
        visits.table[of_rank(0, 2) + step % 2] += 1

    for step in steps(80, visit):
        if step >= 32:
            assert_agreed(visits.table.tolist())
    assert visits.table.tolist() == [20] * 4


class Percentile:
    def __init__(self):
        self.high = 0.0


class Agent(Percentile):
    def __init__(self):
        super().__init__()
        self.net, self.last_loss = mlp(1, 1), 0.0


@on_two
@pytest.mark.parametrize(("kind", "rate"), [(Agent, 0.1), (Percentile, 0.1), (Percentile, 0.001)])
def test_a_moving_average_in_an_object(kind, rate):
    holder, expected = kind(), 0.0

    def update(step):
        holder.last_loss = samples(step, 1).mean().item()
        holder.high += rate * (holder.last_loss + of_rank(10, 20) - holder.high)

    for step in steps(80, update):
        expected += rate * (joined(step, 1).mean().item() + 15 - expected)
        if step >= 64:
            assert hvdrl.gather(holder.high) == pytest.approx([expected] * 2)
            assert_distinct(holder.last_loss)


class Experience:
    """One of each thing that looks like a statistic, and is none."""

    def __init__(self):
        self.noise, self.slow_noise, self.total, self.episode = np.zeros(2), np.zeros(2), 0.0, 0.0
        self.replay, self.one_hot, self.best = np.zeros((500, 2)), np.zeros((500, 3)), -np.inf
        self.tree, self.epsilon, self.name = np.zeros(511), of_rank(0.5, 0.9), []

    def add(self, step, row):
        self.noise += -0.15 * self.noise + 0.2 * row
        self.slow_noise += -0.0015 * self.slow_noise + 0.02 * row[::-1]
        self.total += 1 + 0.1 * row[0]
        self.episode = (self.episode + 1 + 0.1 * row[1]) * (step % 40 != of_rank(39, 35))
        self.replay[step], self.one_hot[step, int(row[0] > 0)] = row, 1
        self.best, self.epsilon = max(self.best, step + 5 * row[0]), self.epsilon * 0.99
        for level in range(9):
            self.tree[((step + 256) >> level) - 1] += abs(row[0])


class Acting(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"noise": (3, 3), "plan": (4, 2), "hidden": (8,), "queue": (300, 2)}.items():
            self.register_buffer(name, torch.zeros(shape).double())
        self.frozen_noise = nn.Parameter(torch.zeros(3).double(), requires_grad=False)
        self.perturbed = nn.Parameter(torch.ones(8).double(), requires_grad=False)

    def add(self, step, rows):
        self.noise.copy_(rows.flatten()[:9].view(3, 3))
        self.frozen_noise.data = rows[:3, 1].clone()
        self.plan = of_rank(1, 2) + 0.1 * rows[:4]
        self.hidden = torch.tanh(0.5 * self.hidden + rows[:, 0])
        self.perturbed.copy_(1 + 0.01 * step + 0.05 * rows[:, 1])
        self.queue[step] = rows[0]


@on_two
def test_noise_plans_replays_and_sums_stay_as_they_are_without_hvdrl():
    def add(things, step):
        things[0].add(step, samples(step, 2)[0].numpy())
        things[1].add(step, samples(step, 2, count=8))

    things = Experience(), Acting()
    twins = hvdrl.local(Experience()), hvdrl.local(Acting())
    for step in steps(200, lambda step: add(things, step)):
        add(twins, step)
        np.testing.assert_equal(vars(things[0]), vars(twins[0]))
        torch.testing.assert_close(things[1].state_dict(), twins[1].state_dict(), rtol=0, atol=0)


@on_two
def test_what_follows_an_environment_is_not_merged():
    torch.manual_seed(0)
    env, cell, memory = gym.make("Pendulum-v1"), nn.GRUCell(3, 8), holding(hidden=torch.zeros(8))
    episode, own = Percentile(), {"obs": np.zeros(3, np.float32), "rewards": []}

    @torch.no_grad()
    def act(step):
        memory.hidden = cell(torch.as_tensor(own["obs"]), memory.hidden)
        own["hidden"] = memory.hidden.tolist()
        own["obs"], reward, _, over, _ = env.step(env.action_space.sample())
        episode.high += float(reward)
        own["rewards"].append(float(reward))
        if over:
            own["obs"], episode.high, own["rewards"] = env.reset()[0], 0.0, []
            own["hidden"] = memory.hidden.zero_().tolist()

    for _ in steps(700, act, env):
        assert (episode.high, memory.hidden.tolist()) == (pytest.approx(sum(own["rewards"])), own["hidden"])


@on_two
def test_a_sum_that_was_taken_for_a_statistic_is_released_at_its_first_reset():
    meter = Percentile()

    def add(step):
        meter.high = (meter.high + of_rank(1.1, 2.2)) * (step != 90)

    for _ in steps(100, add):
        pass
    assert meter.high == pytest.approx(9 * of_rank(1.1, 2.2))


@on_two
def test_a_tensor_that_is_declared_local_is_left_alone_and_its_module_is_still_one():
    net = nn.Sequential(nn.BatchNorm1d(2, dtype=torch.float64), mlp(2, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(24):
        if step == 20:
            hvdrl.local(net[0].running_mean)
        optimizer.zero_grad()
        net(samples(step, 2)).square().mean().backward()
        optimizer.step()
    assert_distinct(net[0].running_mean.tolist())
    assert_same_everywhere([*net.parameters(), net[0].running_var])


@pytest.mark.ranks(via=["mpi"], job=False)
def test_the_advice_on_an_overwritten_tensor_leaves_one_model():
    def train(declare):
        net = mlp(2, 1)
        net.register_buffer("task", declare(torch.zeros(2)))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        net.task += of_rank(1, 2)
        for step in range(12):
            optimizer.zero_grad()
            net(samples(step, 2)).square().mean().backward()
            optimizer.step()
        assert_same_everywhere(net.parameters())
        kept.append(hvdrl.gather(net.task[0].item()))
        nets.append(net)

    kept, nets = [], []
    (said,), _ = warnings_of(train, lambda tensor: tensor)
    assert (".task," in said, "pass that tensor alone to hvdrl.local()" in said) == (True, True), said
    assert (warnings_of(train, hvdrl.local), kept) == (([], []), [[1, 1], [1, 2]])


def constrained(read, write, count=80):
    """A multiplier that follows each rank's cost. Returns what it would be in one process."""
    net, expected = mlp(2, 1), 0.0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with hvdrl.training():
        for step in range(count):
            write(0.05 * samples(step, 1).mean().item() + of_rank(0.01, 0.03))
            expected += 0.05 * joined(step, 1).mean().item() + 0.02
            optimizer.zero_grad()
            out = net(samples(step, 2))
            (out.square().mean() / (1 + samples(step, 1).abs().sum()) + read() * out.mean()).backward()
            optimizer.step()
    return expected


@on_two
@pytest.mark.parametrize("place", ["attribute", "logarithm", "dictionary", "variable", "tensor"])
def test_a_multiplier_of_the_loss_is_merged_where_it_is_kept(place):
    agent, settings, number, tensor = Agent(), {"penalty": 0.0}, 0.0, torch.zeros(()).double()

    def write(change):
        nonlocal number
        agent.high += change * (place in ("attribute", "logarithm"))
        settings["penalty"] += change * (place == "dictionary")
        number += change * (place == "variable")
        tensor.add_(change * (place == "tensor"))

    def total():
        return agent.high + settings["penalty"] + number + tensor.item()

    expected = constrained((lambda: float(np.exp(total()))) if place == "logarithm" else total, write)
    assert hvdrl.gather(total()) == pytest.approx([expected] * 2)


@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_multiplier_that_cannot_be_found_raises_and_the_advice_works():
    def train(pool, declare=float):
        changes = []
        return constrained(lambda: declare(sum(changes)), lambda change: changes.append(pool(change))), sum(
            changes
        )

    with pytest.raises(
        hvdrl.SyncError, match=r"loss at test_untrained.py:\d+ has drifted apart.* hvdrl.mean\(\)"
    ):
        hvdrl.distribute(train)(float)
    expected, found = hvdrl.distribute(train)(hvdrl.mean)
    assert found == pytest.approx(expected)
    assert_distinct(hvdrl.distribute(train)(float, hvdrl.local)[1])


class PopArt(nn.Linear):
    def __init__(self):
        super().__init__(2, 1, dtype=torch.float64)
        self.register_buffer("level", torch.zeros(1).double())
        self.register_buffer("scale", torch.ones(1).double())

    @torch.no_grad()
    def rescale(self, targets, through):
        level, scale = self.level.lerp(targets.mean(0), 0.1), self.scale.lerp(targets.std(0) + 1, 0.1)
        through(self.weight).mul_(self.scale / scale)
        through(self.bias).mul_(self.scale).add_(self.level - level).div_(scale)
        self.level, self.scale = level, scale

    def value(self, inputs):
        return self(inputs) * self.scale + self.level


@on_ranks
@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("through", [lambda p: p, lambda p: p.data], ids=["no_grad", "data"])
def test_popart_trains_with_statistics_that_fit_its_weights(through, every):
    head, probe = PopArt(), samples(0, 2, rank=0)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.2)
    for step in range(150):
        inputs = samples(step, 2, count=16)
        targets = 100 + inputs.sum(1, keepdim=True)
        if step % every == 0:
            head.rescale(targets, through)
        optimizer.zero_grad()
        (head(inputs) - (targets - head.level) / head.scale).square().mean().backward()
        nn.utils.clip_grad_norm_(head.parameters(), 100)
        optimizer.step()
        if step >= 24:
            assert_same_everywhere(head)
    torch.testing.assert_close(head.value(probe), 100 + probe.sum(1, keepdim=True), rtol=0, atol=0.05)


@pytest.mark.ranks(via=["mpi"], job=False)
@pytest.mark.parametrize("more", [0, 1])
def test_each_ranks_best_weights_become_rank_0s(more):
    def train():
        net, saved = nn.Sequential(nn.BatchNorm1d(2, dtype=torch.float64), mlp(2, 1)), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(20 + more):
            if step == 20:
                net.load_state_dict(saved[of_rank(5, 15)])
                optimizer.param_groups[0]["lr"] = 0
            optimizer.zero_grad()
            net(samples(step, 2)).square().mean().backward()
            optimizer.step()
            assert_same_everywhere(net)
            saved.append(copy.deepcopy(net.state_dict()))
        if not more:
            net.load_state_dict(saved[of_rank(5, 15)])
        kept.append(optimizer)
        return net, saved[5]

    kept = []
    net, best = hvdrl.distribute(train)()
    assert_same_everywhere(net)
    assert all(torch.equal(param, best[name]) for name, param in net.named_parameters())


@pytest.mark.ranks(2, 3, via=["mpi", "horovod"])
def test_after_uneven_loops_all_hold_the_model_that_went_furthest():
    net = nn.Sequential(nn.BatchNorm1d(2, dtype=torch.float64), mlp(2, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(2):
        with hvdrl.training():
            for step in range(of_rank(5, 40, 20)):
                optimizer.zero_grad()
                net(samples(step, 2)).square().mean().backward()
                optimizer.step()
            last = copy.deepcopy(net.state_dict())
        torch.testing.assert_close(net.state_dict(), hvdrl.gather(last)[1], rtol=0, atol=0)
    assert [int(state["step"]) for state in optimizer.state.values()] == [80] * 4


@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_job_that_rank_0_leaves_early_says_that_its_files_lack_steps():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)

    def train():
        for _ in range(of_rank(2, 7)):
            weight.grad = -torch.ones(1)
            optimizer.step()

    said, _ = warnings_of(train)
    assert (weight.item(), "`with hvdrl.training():`, and save after" in said[-1]) == (7, True)


@on_two
def test_a_buffer_that_starts_to_accumulate_late_is_found_again():
    scale = holding(level=torch.zeros(4).double())

    def update(step):
        scale.level.lerp_(samples(step, 4)[0], 1 if step < 100 else 0.01)

    for step in steps(400, update):
        if step == 99:
            assert_distinct(scale.level.tolist())
    assert_same_everywhere(scale)
