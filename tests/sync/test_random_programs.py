"""Seeded random training programs: N ranks must take the steps of one process on the joined batch."""

import random
from functools import partial

import pytest
import torch

from tests.support.models import assert_matches_one_process, mlp, weight

OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    partial(torch.optim.RMSprop, lr=0.01, eps=1e-3),
]


def run_program(seed, batch):
    draw = random.Random(seed)
    layers = [mlp(3, 3) for _ in range(draw.randint(2, 5))]

    def some(items):
        return draw.sample(items, draw.randint(1, len(items)))

    def parameters(modules):
        return [param for module in modules for param in module.parameters()]

    owned = [some(layers) for _ in range(draw.randint(1, 3))]
    optimizers = [draw.choice(OPTIMIZERS)(parameters(modules)) for modules in owned]
    trained = [layer for layer in layers if any(layer in modules for modules in owned)]
    untrained = weight(0.0)  # torch cannot clip by value unless something has a gradient.
    untrained.grad = torch.zeros_like(untrained)
    for step in range(30):
        action = (
            draw.choice(["backward", "backward", "step", "step", "norm", "value", "zero"]) if step else ""
        )
        if action == "step":
            draw.choice(optimizers).step()
        elif action == "zero":
            draw.choice(optimizers).zero_grad(draw.random() < 0.5)
        elif action in ("norm", "value"):
            clip = getattr(torch.nn.utils, f"clip_grad_{action}_")
            clip([*parameters(some(trained)), untrained], 0.1)
        else:
            x = batch(1000 * seed + step, 3)
            # The first layer sees only some samples, so on some ranks it has no gradient at all.
            gate, *rest = some(layers)
            chosen = x[:, 0] > 1
            loss = gate(x[chosen]).square().sum() if chosen.any() else torch.zeros((), requires_grad=True)
            for layer in rest:
                x = layer(x).tanh()
            ((loss + x.square().sum()) / len(x)).backward()
    return parameters(layers)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(8, 25))]
)
@pytest.mark.ranks(2, via=["mpi", "horovod"])
def test_two_ranks(seed):
    assert_matches_one_process(partial(run_program, seed))


@pytest.mark.parametrize("seed", range(25, 30))
@pytest.mark.ranks(3, via=["mpi"])
def test_three_ranks(seed):
    assert_matches_one_process(partial(run_program, seed))
