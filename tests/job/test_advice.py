"""Each script fails with advice, and trains one model once it follows that advice."""

import random
from contextlib import nullcontext

import pytest
import torch

import hvdrl
from tests.support.models import assert_same_everywhere, mlp, samples

pytestmark = pytest.mark.ranks(via=["mpi"], job=False)


def agents(count):
    """A function for each that updates it, and compares the ranks afterwards."""

    def make():
        net = mlp(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

        def update():
            optimizer.zero_grad()
            net(samples(0, 2)).square().mean().backward()
            optimizer.step()
            assert_same_everywhere(net)

        return update

    random.seed(0)
    return [make() for _ in range(count)]


def random_order(followed):
    updates = agents(3)
    for _ in range(8):
        with hvdrl.same_random() if followed else nullcontext():
            order = random.sample(updates, 3)
        for update in order:
            update()


def varying_steps(followed):
    critic, actor = agents(2)
    for _ in range(8):
        count = random.randint(2, 5)
        for _ in range(round(hvdrl.mean(count)) if followed else count):
            critic()
        actor()


def early_stop(followed):
    critic, actor = agents(2)
    for _ in range(8):
        for _ in range(4):
            actor()
            is_far = random.random() > 0.6
            if hvdrl.any(is_far) if followed else is_far:
                break
        critic()


@pytest.mark.parametrize(
    ("train", "advice"),
    [(random_order, "hvdrl.same_random()"), (varying_steps, "hvdrl.mean(count)"), (early_stop, "hvdrl.any(")],
)
def test_different_paths(train, advice):
    with pytest.raises(hvdrl.SyncError, match="different paths") as raised:
        hvdrl.distribute(train)(followed=False)
    assert advice in str(raised.value)
    hvdrl.distribute(train)(followed=True)
