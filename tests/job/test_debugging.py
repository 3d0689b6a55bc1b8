"""The debug log gives each decision, and torch's profiler shows where a step waits and sums."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

import hvdrl
from tests.support.models import mlp


def train():
    net, loader = mlp(1, 1), DataLoader(torch.arange(8.0, dtype=torch.float64)[:, None], batch_size=2)
    list(loader)
    optimizer = torch.optim.SGD(net.parameters())
    for batch in loader:
        net(batch).sum().backward()
        optimizer.step()
    with torch.no_grad():
        list(loader)


@pytest.mark.ranks(via=["mpi"], job=False)
def test_the_debug_log(capfd):
    hvdrl.distribute(train, debug=True)()
    text = capfd.readouterr().err
    assert re.findall(r"loader: (.*)the pass at \S*test_debugging.py:\d+(.*)", text) == [
        ("", " is in the order of one process"),
        ("the ranks share ", ""),
        ("", " is in the order of one process"),
    ]
    for line in (
        "optimizer: found optimizer 1 (SGD), with 2 tensors",
        "patch: torch.nn.modules.module.Module.__init__",
    ):
        assert text.count(f"{'[rank 1] ' * hvdrl.rank()}DEBUG:hvdrl:{line}") == 1
    hvdrl.distribute(train)()
    assert "DEBUG" not in capfd.readouterr().err


@pytest.mark.ranks(via=["mpi"])
def test_the_profilers_ranges():
    net = mlp(1, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            (net[0].bias * (1 + hvdrl.rank())).sum().backward()
            optimizer.step()
    assert [event.name for event in profile.events() if "hvdrl" in event.name] == [
        "hvdrl: wait",
        "hvdrl: sum",
    ]
