"""Steps that CUDA graphs capture, in part or whole."""

import time
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hvdrl
from hvdrl.comm import world
from hvdrl.job import open_jobs
from tests.gpu.support import (
    HAS_GPU,
    captured,
    needs_gpu,
    never_waiting,
    on_ranks,
    on_ranks_without_job,
    own,
    transports,
    weight,
)
from tests.support.models import assert_matches_one_process, assert_same_everywhere, mlp, of_rank
from tests.support.watching import early_sums, small_buckets

pytestmark = pytest.mark.usefixtures("device")


def descent(*gradients):
    """A weight, the gradient that its update gives it, and that update."""
    w, gradient = weight(0.0), own(*gradients)
    optimizer = torch.optim.SGD([w], lr=1)

    def update():
        optimizer.zero_grad()
        (w * gradient).sum().backward()
        optimizer.step()

    return w, gradient, update


@on_ranks
@transports("horovod", "nccl", "host")
@pytest.mark.parametrize("clip", [False, True])
def test_a_replayed_backward_pass_and_an_eager_step(transport, clip):
    w, gradient = weight(0.0), own(0.0, 0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    graph = captured(lambda: (optimizer.zero_grad(), (w * gradient).sum().backward()), warm_ups=1)
    for scale in (1, 10, 100):
        if clip:  # An average that no step uses must not pass for that of the next replay.
            graph.replay()
            clip_grad_value_([w], 1000)
        gradient.fill_(scale * of_rank(1, 3))
        graph.replay()
        optimizer.step()
    assert w.item() == -222


@on_ranks
@pytest.mark.parametrize("alone_first", [False, True])
def test_the_first_sum_comes_before_the_first_capture(alone_first, monkeypatch):
    connection = world.existing()
    monkeypatch.setattr(connection._groups, "_groups", groups := {})
    monkeypatch.setattr(connection.lockstep, "connect_for_captures", connection._connect_for_captures)
    w, gradient, update = descent(1.0, 3.0)
    assert not groups
    if alone_first:
        if hvdrl.rank() == 1:
            captured(lambda: gradient + 1)
        assert (hvdrl.gather(hvdrl.rank()), len(groups)) == ([0, 1], 1)
    captured(update).replay()
    assert (w.item(), len(groups)) == (-2, 1)


@on_ranks
def test_a_capture_beside_an_early_sum(device):
    def train(batch):
        net, x = mlp(3, 16, 1).to(device), batch(0, 3).to(device)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        def update(stepping=True):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            stepping and optimizer.step()

        for step in range(8):
            update(stepping=step < 7)
        graph = captured(update)
        for _ in range(2):
            graph.replay()
        update()
        return [param.cpu() for param in net.parameters()]

    with small_buckets(), early_sums() as fates:
        assert_matches_one_process(train)
    assert fates == [True, True, False]


@on_ranks
@transports("auto", "nccl")
@pytest.mark.parametrize("warm_ups", [0, 1])
def test_a_whole_step(transport, warm_ups, capfd):
    w, gradient, update = descent(1.0, 3.0)
    graph = captured(update, warm_ups)
    assert w.item() == -2 * warm_ups
    for scale in (1, 10, 100):
        gradient.fill_(scale * of_rank(1, 3))
        graph.replay()
        assert_same_everywhere([w])
    assert w.item() == -222 - 2 * warm_ups
    assert "captured steps sum through torch.distributed" in hvdrl.gather(capfd.readouterr().err)[0]


def regression(device, batch, wrap, steps=14):
    """Two optimizers and a clip. `wrap` turns the network and the update into those that are used."""
    encoder, head = mlp(3, 4).to(device), mlp(4, 4, 1).to(device)
    adam = HAS_GPU and torch.optim.Adam(encoder.parameters(), lr=0.01, capturable=True)
    optimizers = [
        adam or torch.optim.SGD(encoder.parameters(), lr=0.1),
        torch.optim.SGD(head.parameters(), 0.1, 0.9),
    ]

    def update(x, network=head):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = (network(encoder(x)) - 1).square().mean()
        loss.backward()
        clip_grad_norm_(network.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    step = wrap(head, update) if batch.__name__ == "samples" else update
    for number in range(steps):
        step(batch(number, 3).to(device))
        assert_same_everywhere([*encoder.parameters(), *head.parameters()])
    return [param.cpu() for param in (*encoder.parameters(), *head.parameters())]


def by_hand(network, update):
    made = []

    def step(x):
        if not made:
            made.extend([x, captured(lambda: update(x), warm_ups=1)])
        else:
            made[0].copy_(x)
            made[1].replay()

    return step


def graphed_callable(network, update):
    example = torch.zeros(4, 4, dtype=torch.float64, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(network, (example,))
    return lambda x: update(x, graphed)


def tensordicts(network, update):
    from tensordict.nn import CudaGraphModule

    return CudaGraphModule(update, warmup=3)


def compiled_network(network, update):
    compiled = torch.compile(network, mode="reduce-overhead")
    return lambda x: (torch.compiler.cudagraph_mark_step_begin(), update(x, compiled))


def compiled_update(network, update):
    compiled = torch.compile(update, mode="reduce-overhead")
    return lambda x: (torch.compiler.cudagraph_mark_step_begin(), compiled(x))


def compiled_in_tensordicts(network, update):
    return tensordicts(network, torch.compile(update))


REAL = (graphed_callable, tensordicts, compiled_network, compiled_update, compiled_in_tensordicts)


@on_ranks
@pytest.mark.parametrize("wrap", [by_hand, *(pytest.param(wrap, marks=needs_gpu) for wrap in REAL)])
def test_the_steps_of_one_process(device, wrap, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        assert_matches_one_process(lambda batch: regression(device, batch, wrap), tolerance=1e-6)
    assert len(replays) >= 10


@on_ranks
def test_a_replay_does_not_wait_for_the_device():
    w, _, update = descent(1.0, 3.0)
    graph = captured(update, warm_ups=1)
    for _ in range(15):  # The ranks compare their models at some of these.
        graph.replay()
    with never_waiting():
        for _ in range(15):
            graph.replay()
    assert w.item() == -62


@on_ranks
def test_a_captured_closure_gives_the_mean_loss():
    w, gradient, losses = weight(1.0), own(1.0, 3.0), []
    optimizer = torch.optim.SGD([w], lr=1)

    def closure():
        optimizer.zero_grad()
        loss = (w * gradient).sum()
        loss.backward()
        return loss

    captured(lambda: losses.append(optimizer.step(closure)), warm_ups=1).replay()
    assert [loss.item() for loss in (*losses, w)] == [2, -2, -3]


@on_ranks
def test_a_capture_may_take_longer_than_the_watchdogs_beat():
    w, _, update = descent(1.0, 3.0)
    captured(lambda: (update(), time.sleep(0.7)), warm_ups=1).replay()
    assert w.item() == -4


@on_ranks
def test_what_a_graph_holds_keeps_its_address_through_a_broadcast(device):
    class Normaliser:
        def __init__(self):
            self.count, self.mean, self.var = own(1.0, 1.0), own(0.0, 5.0), own(1.0, 1.0)

    w, gradient, normaliser = weight(0.0), own(1.0, 3.0), Normaliser()
    optimizer = torch.optim.SGD([w], lr=1, momentum=0.5)
    hvdrl.broadcast(normaliser)

    def update():
        optimizer.zero_grad()
        (w * (gradient + normaliser.mean)).sum().backward()
        optimizer.step()

    graph = captured(update, warm_ups=1)
    optimizer.state[w]["momentum_buffer"].fill_(of_rank(8, 100))
    normaliser.mean.fill_(of_rank(10, 50))
    hvdrl.broadcast(optimizer, normaliser)
    graph.replay()
    assert w.item() == -2 - (4 + 12)


@on_ranks_without_job
def test_replays_count_as_steps_and_are_checked():
    @hvdrl.distribute(check_every=4)
    def train():
        w, _, update = descent(1.0, 3.0)
        graph = captured(update)
        for step in range(1, 10):
            w.data.add_(hvdrl.rank() * (step == 6))
            graph.replay()
            seen.append(hvdrl.gather(w.item()))

    seen = []
    train()
    assert (seen[5], seen[7:]) == ([-12, -11], [[-16, -16], [-18, -18]])


@on_ranks_without_job
def test_a_replayed_gradient_that_is_not_finite_is_traced():
    @hvdrl.distribute
    def train():
        _, gradient, update = descent(1.0, 3.0)
        graph = captured(lambda: (update(), update()), warm_ups=1)
        for replay in range(1, 4):
            gradient.fill_(of_rank(1, torch.inf if replay == 2 else 3))
            graph.replay()

    with pytest.raises(hvdrl.SyncError, match=r"^Rank 1 computed a gradient that is not finite at step 5,"):
        train()


@on_ranks_without_job
@pytest.mark.parametrize(
    ("other", "says"),
    [("graph", "wants to replay CUDA graph"), ("step", "wants to step"), ("end", "has finished")],
)
def test_a_replay_that_another_rank_does_not_make_raises(other, says):
    @hvdrl.distribute
    def train():
        _, _, update = descent(1.0, 3.0)
        first, second = captured(update, warm_ups=1), captured(update)
        of_rank(first.replay, {"graph": second.replay, "step": update, "end": list}[other])()

    with pytest.raises(hvdrl.SyncError, match=rf"rank 0 wants to replay CUDA graph \d+.*\n  rank 1 {says}"):
        train()


@on_ranks_without_job
def test_a_graph_serves_later_jobs_and_nothing_outside_one():
    @hvdrl.distribute
    def first():
        w, _, update = descent(1.0, 3.0)
        graph = captured(update, warm_ups=1)

        @hvdrl.main_only
        def alone():
            with pytest.raises(hvdrl.UnsupportedError, match="function for one rank"):
                graph.replay()

        alone()
        return w, graph

    w, graph = first()
    leftover = open_jobs.current()  # An earlier test's explicit call opens a job that lasts until exit.
    refused = pytest.raises(hvdrl.UnsupportedError, match="cannot be replayed outside an hvdrl job")
    with leftover.suspended() if leftover else nullcontext(), refused:
        graph.replay()
    hvdrl.distribute(lambda: graph.replay())()
    assert w.item() == -4


@on_ranks
@transports("horovod", "host")
def test_a_transport_that_cannot_be_captured(transport):
    w, _, update = descent(1.0, 3.0)
    with pytest.raises(hvdrl.UnsupportedError, match=f"transport='{transport}' is set. Use 'auto' or 'nccl'"):
        captured(update, warm_ups=1)
    update()
    assert w.item() == -4


@on_ranks
def test_an_optimizer_that_is_built_in_the_capture():
    w = weight(0.0)
    with pytest.raises(hvdrl.UnsupportedError, match=r"Build the optimizer, .* before the capture"):
        captured(lambda: (w + 1, torch.optim.SGD([w], lr=1)))
