"""Whatever a script does to a gradient acts on the mean, and a rank that only looks holds nobody up."""

import pytest
import torch
from torch import nn

import hvdrl
from tests.support.models import (
    assert_matches_one_process,
    assert_same_everywhere,
    mlp,
    of_rank,
    samples,
    weight,
)

pytestmark = pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"])


def by_norm(params):
    norm = sum(p.grad.square().sum() for p in params).sqrt()
    for p in params:
        p.grad.mul_(min(1, 0.1 / norm))


EDITS = {
    "clamp": lambda params: [p.grad.clamp_(-0.05, 0.05) for p in params],
    "data": lambda params: [p.grad.data.clamp_(-0.05, 0.05) for p in params],
    "assigned": lambda params: [setattr(p, "grad", p.grad.sign()) for p in params],
    "norm": by_norm,
}


@pytest.mark.parametrize("logs", [None, 0, 1], ids=["", "rank 0 logs", "rank 1 logs"])
def test_each_edit_gives_the_step_of_one_process(logs):
    def train(edit, batch):
        net, scale = mlp(2, 3, 1), weight(1.0)
        groups = list(net.parameters()), [scale]
        optimizers = [torch.optim.SGD(params, lr=0.1) for params in groups]
        for step in range(4):
            for part in range(2):
                (scale * net(batch(2 * step + part, 2))).square().mean().backward()
                if of_rank(0, 1, 2) == logs:
                    assert net[0].weight.grad.norm() > 0
            for params, optimizer in zip(groups, optimizers, strict=True):
                edit(params)
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 2 == 0)
        return [*groups[0], scale]

    for edit in EDITS.values():
        assert_matches_one_process(lambda batch, edit=edit: train(edit, batch))


def test_a_rank_that_looks_alone_sees_its_own_gradient_however_often():
    w = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(of_rank(50, 1, 1)):
        optimizer.zero_grad()
        (w * of_rank(1, 3, 2)).backward()
        assert not hvdrl.is_main() or w.grad == 1
    optimizer.step()
    assert w.item() == -2


class Preconditioned(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(params, lr=1)

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.data.clamp_(max=5).div_(of_rank(1, 4, 1.6))
        self.inner.step()


def test_an_optimizer_that_edits_the_mean_and_steps_another():
    w = nn.Parameter(torch.zeros((), dtype=torch.float64))
    optimizer = Preconditioned([w])
    for step in range(3):
        optimizer.zero_grad()
        (w * of_rank(10, -2, 4)).backward()
        optimizer.step()
        assert w.item() == pytest.approx(-2.5 * (step + 1))


def test_an_edit_with_a_ranks_own_numbers_leaves_one_model():
    net = mlp(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        net(samples(step, 2)).square().mean().backward()
        net[0].weight.grad.data.add_(samples(step, 2)[0])
        optimizer.step()
        assert_same_everywhere(net)


def test_an_edit_after_as_many_passes_as_each_rank_needs():
    w = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(of_rank(1, 7, 4)):
        (1 * w).backward()
    w.grad.clamp_(max=3)
    optimizer.step()
    assert w.item() == -3
