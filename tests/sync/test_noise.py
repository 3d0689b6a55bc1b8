"""The gradient noise scale, on problems whose noise is known."""

import pytest
import torch

import hvdrl
from hvdrl.job import open_jobs


def estimate(signal, spread, clip=False):
    """Each of 400 weights has a gradient of `signal`, plus a rank's own noise."""
    layer = torch.nn.Linear(400, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    generator = torch.Generator().manual_seed(hvdrl.rank())
    for _ in range(600):
        layer.weight.grad = signal + spread * torch.randn(1, 400, generator=generator)
        if clip:
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
    hvdrl.assert_in_sync()
    return open_jobs.current().engine.noise.estimates()["layer"]


@pytest.mark.ranks(2, 3, via=["mpi"])
@pytest.mark.parametrize(("spread", "clip"), [(0.5, False), (3, False), (3, True)])
def test_it_is_the_noise_over_the_signal(spread, clip):
    found = estimate(1, spread, clip)
    assert (found.scale, found.is_bound) == (pytest.approx(spread**2, rel=0.15), False)


@pytest.mark.ranks(2, 3, via=["mpi"])
def test_with_no_signal_it_is_a_large_lower_bound():
    found = estimate(0, 1)
    assert (found.scale > 40, found.is_bound) == (True, True)
