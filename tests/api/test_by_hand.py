"""`DistributedOptimizer`, `broadcast` and `assert_in_sync`, used by hand outside any job."""

import types

import pytest
import torch

import hvdrl
from tests.support.models import assert_same_everywhere, mlp, of_rank, samples, weight

# The first such call opens a job that lasts until exit, so these tests have a launch of their own.
pytestmark = pytest.mark.ranks(job=False, library="explicit")


def step(optimizer, w, *gradients):
    optimizer.zero_grad()
    (w * of_rank(*gradients)).sum().backward()
    optimizer.step()


def test_the_optimizer_stays_what_it_was():
    w = weight(of_rank(0.0, 9.0))
    optimizer = torch.optim.SGD([w], lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert hvdrl.DistributedOptimizer(optimizer) is optimizer
    assert type(optimizer) is torch.optim.SGD
    for _ in range(2):
        step(optimizer, w, 1, 3)
        scheduler.step()
    assert w.item() == -3


def test_other_optimizers_are_left_alone():
    w = weight(0.0)
    step(torch.optim.SGD([w], lr=1), w, 1, 3)
    assert w.item() == of_rank(-1, -3)


def test_broadcast_sends_adam_state_and_takes_no_step():
    w = weight(0.0)
    optimizer = torch.optim.Adam([w], lr=of_rank(0.1, 0.7))
    for _ in range(of_rank(1, 3)):
        step(optimizer, w, 2, -5)
    hvdrl.broadcast(optimizer)
    state = optimizer.state[w]
    assert (w.item(), state["exp_avg"].item()) == pytest.approx((-0.1, 0.2))
    assert (state["step"].item(), optimizer.param_groups[0]["lr"]) == (1, 0.1)


def test_broadcast_of_an_agent_leaves_its_data():
    torch.manual_seed(hvdrl.rank())
    agent = types.SimpleNamespace(
        nets={"actor": mlp(2, 2)}, log_alpha=weight(of_rank(1.0, 2.0)), replay=torch.full((3,), hvdrl.rank())
    )
    count = torch.tensor(of_rank(4, 5))
    hvdrl.broadcast(agent, count)
    assert_same_everywhere(agent.nets["actor"])
    assert (agent.log_alpha.item(), count.item(), agent.replay[0].item()) == (1, 4, hvdrl.rank())
    with pytest.raises(TypeError, match="found no module, optimizer or tensor"):
        hvdrl.broadcast(object())


def test_assert_in_sync_names_each_tensor_that_differs():
    net = mlp(2, 2, 1)
    hvdrl.broadcast(net)
    hvdrl.assert_in_sync(net)
    if hvdrl.rank():
        net[2].bias.data += 1e-15
    with pytest.raises(hvdrl.SyncError, match=r"2\.bias: differs from rank 0 on rank 1") as raised:
        hvdrl.assert_in_sync(net)
    assert "weight" not in str(raised.value)


def test_horovods_arguments():
    import horovod.torch as hvd

    net = mlp(3, 1)
    optimizer = hvdrl.DistributedOptimizer(
        torch.optim.SGD(net.parameters(), lr=1),
        named_parameters=net.named_parameters(),
        compression=hvd.Compression.none,
        backward_passes_per_step=2,
        op=hvd.Average,
        num_groups=1,
        groups=1,
        sparse_as_dense=True,
        process_set=hvd.global_process_set,
    )
    before = net[0].bias.item()
    for number in range(2):
        (net(samples(number, 3)).mean() * of_rank(1, 2)).backward()
    optimizer.step()
    assert net[0].bias.item() == pytest.approx(before - 3)
    refused = [
        ("op", hvd.Sum),
        ("op", hvd.Adasum),
        ("gradient_predivide_factor", 2.0),
        ("compression", "zip"),
    ]
    for name, value in [*refused, ("process_set", hvd.ProcessSet([0]))]:
        with pytest.raises(hvdrl.UnsupportedError, match=f"does not support this {name}"):
            hvdrl.DistributedOptimizer(optimizer, **{name: value})


def test_fp16_compression_rounds_and_does_not_overflow():
    import horovod.torch as hvd

    w = weight(0.0, 0.0)
    optimizer = hvdrl.DistributedOptimizer(torch.optim.SGD([w], lr=1), compression=hvd.Compression.fp16)
    step(optimizer, w, torch.tensor([1.0001, 60_000]), torch.tensor([2.0, 60_000]))
    assert w.tolist() == [-1.5, -60_000]
