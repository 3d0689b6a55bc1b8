"""Small models, and comparisons between ranks that do not rely on hvdrl's own checks."""

import contextlib
import warnings
from itertools import pairwise

import pytest
import torch
from torch import nn

import hvdrl
from hvdrl.host.placement import placement


def mlp(*sizes, dtype=torch.float64):
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b, dtype=dtype), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def weight(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def of_rank(*values):
    """To hvdrl, a test that uses this has not asked for its rank."""
    return values[placement().rank]


def samples(step, width, rank=None, count=4, dtype=torch.float64):
    """One rank's batch at a step. hvdrl does not see the seed of the compiled class."""
    generator = torch._C.Generator().manual_seed(100 * step + (placement().rank if rank is None else rank))
    return torch.randn(count, width, generator=generator, dtype=torch.float64).to(dtype)


def joined(step, width, **options):
    return torch.cat([samples(step, width, rank, **options) for rank in range(hvdrl.size())])


def bits(tensor):
    return bytes(tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).tolist())


def assert_same_everywhere(tensors):
    """Bit for bit. Takes a module, or tensors by name or by position."""
    if isinstance(tensors, nn.Module):
        tensors = tensors.state_dict()
    named = dict(tensors) if isinstance(tensors, dict) else dict(enumerate(tensors))
    assert named
    first, *others = hvdrl.gather({name: bits(tensor) for name, tensor in named.items()})
    assert [name for other in others for name in first if other[name] != first[name]] == []


def assert_distinct(value):
    values = hvdrl.gather(repr(value))
    assert len(set(values)) == hvdrl.size(), values


def assert_matches_one_process(train, tolerance=1e-9):
    """`train(batch)` returns tensors. `batch(step, width)` is a rank's own at first, then that of all."""
    with hvdrl.same_random():
        state = torch.get_rng_state()
        ours = train(samples)
    assert_same_everywhere(ours)

    @hvdrl.main_only
    def alone():
        torch.set_rng_state(state)
        return [tensor.detach() for tensor in train(joined)]

    torch.testing.assert_close([tensor.detach() for tensor in ours], alone(), rtol=0, atol=tolerance)


def warnings_of(function, *args, **options):
    """Runs it as a job. Returns what rank 0 was warned of while the job ran, and what again at its end."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hvdrl.distribute(function, **options)(*args)
    said = hvdrl.gather([str(found.message) for found in caught if found.category is hvdrl.HvdrlWarning])
    assert not any(said[1:])
    again = [text for text in said[0] if text.startswith("The job has ended")]
    return [text for text in said[0] if text not in again], again


def assert_agreed(value):
    assert hvdrl.gather(value) == [value] * hvdrl.size()


def warns_on_main(match):
    return pytest.warns(hvdrl.HvdrlWarning, match=match) if hvdrl.is_main() else contextlib.nullcontext()
