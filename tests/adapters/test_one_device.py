"""Fabric and Accelerate see one device on each rank, and the ranks train one model."""

from importlib import import_module

import pytest
import torch

import hvdrl
from tests.support.models import assert_matches_one_process, mlp

pytestmark = pytest.mark.ranks(via=["mpi"])


def fit(batch, setup, backward, clip):
    net = mlp(2, 1)
    wrapped, optimizer = setup(net, torch.optim.Adam(net.parameters(), lr=0.1))
    for step in range(4):
        optimizer.zero_grad()
        backward(wrapped(batch(step, 2)).square().mean())
        clip(wrapped, optimizer)
        optimizer.step()
    return list(net.parameters())


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize(("devices", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "auto")])
def test_fabric(package, devices, strategy):
    build = import_module(package).Fabric
    fabric = build(accelerator="cpu", devices=devices, strategy=strategy, precision="64-true")
    fabric.launch()

    def clip(net, optimizer):
        fabric.clip_gradients(net, optimizer, max_norm=0.1)

    assert_matches_one_process(lambda batch: fit(batch, fabric.setup, fabric.backward, clip))
    with pytest.raises(hvdrl.UnsupportedError, match=r"Fabric's strategy fsdp .* Fabric\(strategy='auto'\)"):
        build(strategy="fsdp")


def test_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)

    def clip(net, optimizer):
        accelerator.clip_grad_norm_(net.parameters(), 0.1)

    assert_matches_one_process(lambda batch: fit(batch, accelerator.prepare, accelerator.backward, clip))
