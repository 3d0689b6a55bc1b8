"""Marks and helpers for tests that run on a GPU where there is one, and on `stand_in` elsewhere."""

from contextlib import contextmanager

import pytest
import torch

import hvdrl
from tests.gpu import stand_in

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
on_ranks = pytest.mark.ranks(via=["mpi"], gpu=True)
on_ranks_without_job = pytest.mark.ranks(via=["mpi"], gpu=True, job=False)


def transports(*names):
    return pytest.mark.parametrize("transport", names, indirect=True)


def weight(*values):
    return torch.tensor(values, device=hvdrl.device(), requires_grad=True)


def own(*values):
    """One value for each rank."""
    return torch.tensor(values[hvdrl.rank()], device=hvdrl.device())


@contextmanager
def never_waiting():
    """Inside, whatever makes the host wait for the device raises."""
    if not HAS_GPU:
        with stand_in.NoReading():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def side_stream():
    if not HAS_GPU:
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(function, warm_ups=0):
    with side_stream():
        for _ in range(warm_ups):
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph
