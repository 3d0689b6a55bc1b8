"""Large gradients are summed during the backward pass. Whatever the script does, they equal those of the late sum."""

import random
import threading
from contextlib import suppress

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import hvdrl
from hvdrl.sync import buffer
from hvdrl.sync.early import EarlySum
from tests.support.models import assert_same_everywhere, mlp, of_rank, samples
from tests.support.watching import early_sums, small_buckets

pytestmark = pytest.mark.ranks(via=["mpi", "horovod", "gloo"], usual=["mpi2"], job=False)
STEPS = 14


def compare(update, steps=STEPS, build=lambda: mlp(3, 16, 16, 2), even=True, **options):
    """Runs one job with each kind of sum, and gives the fate of each early one: whether it was used."""

    @hvdrl.distribute(**options)
    def train():
        torch.manual_seed(0)
        net, history = build(), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5)
        for step in range(steps):
            history.append(update(net, optimizer, step))
            optimizer.step()
            history.append([param.detach().clone() for param in net.parameters()])
            if even:
                assert_same_everywhere(net)
        return history

    late = train()
    with small_buckets(), early_sums() as fates:
        early = train()
    tolerance = 0 if hvdrl.size() == 2 else 1e-12  # More than two numbers can be added in several orders.
    torch.testing.assert_close(early, late, rtol=0, atol=tolerance)
    assert "hvdrl-sums" not in [thread.name for thread in threading.enumerate()]
    return fates


def backward(net, step):
    first = next(net.parameters())
    net(samples(step, 3).to(first.dtype)).square().mean().backward()


def plain(net, optimizer, step):
    optimizer.zero_grad()
    backward(net, step)


def lasting(net, optimizer, step):
    optimizer.zero_grad(set_to_none=False)
    backward(net, step)


def never_zeroed(net, optimizer, step):
    backward(net, step)


def clipped(net, optimizer, step):
    plain(net, optimizer, step)
    return clip_grad_norm_(net.parameters(), 0.01)


def accumulated(net, optimizer, step):
    plain(net, optimizer, step)
    backward(net, 100 + step)
    hvdrl.barrier()


def after_a_discarded_pass(net, optimizer, step):
    backward(net, 100 + step)
    plain(net, optimizer, step)


def partly_unused(net, optimizer, step):
    optimizer.zero_grad()
    backward(net[: of_rank(1, 3, 3)], step)


@pytest.mark.parametrize(
    "update", [plain, lasting, never_zeroed, clipped, accumulated, after_a_discarded_pass, partly_unused]
)
@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"], job=False)
def test_a_steady_loop_sums_early_from_its_sixth_step(update):
    assert compare(update) == [True] * (STEPS - 5)


def test_the_buckets_leave_before_the_backward_pass_ends(monkeypatch):
    made, seen = [], []
    original = EarlySum.__init__
    monkeypatch.setattr(EarlySum, "__init__", lambda self, *a: made.append(self) or original(self, *a))

    def update(net, optimizer, step):
        optimizer.zero_grad()
        hidden = net[0](samples(step, 3))
        hidden.register_hook(lambda _: seen.append(made[0].started if made else 0))
        net[1:](hidden).square().mean().backward()
        if made and step == STEPS - 1:
            assert 0 < seen[-1] < made[0].started

    assert all(compare(update))
    assert made


def test_a_delayed_actor_is_foreseen():
    def update(net, optimizer, step):
        return (after_a_discarded_pass if step % 2 else plain)(net, optimizer, step)

    assert compare(update) == [True] * (STEPS - 6)


def test_a_step_with_a_closure():
    def update(net, optimizer, step):
        optimizer.step(lambda: plain(net, optimizer, step))
        plain(net, optimizer, 100 + step)

    assert compare(update) == [True] * (2 * STEPS - 5)


@pytest.mark.parametrize("compression", ["none", "fp16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_that_travel_in_another_type(dtype, compression):
    assert compare(plain, build=lambda: mlp(3, 32, 16, 2, dtype=dtype), compression=compression) == [True] * 9


SURPRISES = {
    "another_pass": lambda net: backward(net, 99),
    "zero": lambda net: net.zero_grad(),
    "in_place": lambda net: net[2].weight.grad.mul_(3),
    "data": lambda net: net[2].weight.grad.data.clamp_(-0.01, 0.01),
    "numpy": lambda net: net[2].weight.grad.numpy().fill(1),
    "replaced": lambda net: setattr(net[2].bias, "grad", torch.ones_like(net[2].bias)),
    "deleted": lambda net: delattr(net[2].bias, "grad"),
    "read": lambda net: net[2].weight.grad.clone(),
    "alone": lambda net: hvdrl.main_only(backward)(net, 99),
}


@pytest.mark.parametrize("surprise", SURPRISES)
@pytest.mark.parametrize("base", [plain, lasting])
@pytest.mark.ranks(via=["mpi", "horovod"], usual=["mpi2"], job=False)
def test_a_surprise_on_one_rank_costs_one_sum(base, surprise):
    def update(net, optimizer, step):
        base(net, optimizer, step)
        if step == 7 and (hvdrl.rank() == 1 or surprise == "alone"):
            found = SURPRISES[surprise](net)
            return found if surprise == "read" else None

    fates = compare(update)
    assert (fates[:3], fates.count(False)) == ([True, True, False], 1)
    assert fates[-1] or (base, surprise) == (lasting, "numpy")  # Memory that NumPy has known counts as held.


@pytest.mark.parametrize("layers", [0, 1, 3])
def test_a_rank_whose_pass_ends_short(layers):
    def update(net, optimizer, step):
        optimizer.zero_grad()
        if step != 7 or hvdrl.rank() == 0:
            backward(net, step)
        elif layers:
            net[-layers:](samples(step, 16)).sum().backward()

    assert compare(update)[:3] == [True, True, False]


def test_a_rank_that_reads_its_gradients_at_each_step_causes_no_sum_in_vain():
    def update(net, optimizer, step):
        plain(net, optimizer, step)
        return net[0].weight.grad.norm() if hvdrl.is_main() else None

    assert compare(update) == []


@pytest.mark.parametrize("hold", [lambda g: g, torch.Tensor.detach, lambda g: g.data, torch.Tensor.numpy])
@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_gradient_that_is_kept_past_its_step_keeps_its_values(hold):
    def update(net, optimizer, step):
        kept = hold(net[2].weight.grad) if step > 6 else None
        plain(net, optimizer, step)
        return kept

    assert compare(update)[-1]


@pytest.mark.parametrize("base", [lasting, plain])
@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_write_through_a_reference_from_before_the_pass(base):
    def update(net, optimizer, step):
        base(net, optimizer, step)
        held = net[2].weight.grad.data if step == 7 else None
        backward(net, 100 + step)
        if held is not None:
            held.mul_(1 + hvdrl.rank())

    assert compare(update)[:2] == [True, True]


@pytest.mark.parametrize("longer", [0, 1])
@pytest.mark.filterwarnings("ignore:Rank 1 trained on")
def test_a_rank_that_finishes_first(longer):
    assert compare(plain, steps=12 if hvdrl.rank() == longer else 8, even=False)[:3] == [True] * 3


def test_a_last_pass_with_no_step_and_a_layer_that_is_thawed():
    def build():
        net = mlp(3, 16, 16, 2)
        net[0].requires_grad_(False)
        return net

    def update(net, optimizer, step):
        net[0].requires_grad_(step >= 7)
        if step == STEPS - 1 and hvdrl.rank() == 1:
            optimizer.register_step_post_hook(lambda *_: backward(net, 0))
        plain(net, optimizer, step)

    assert compare(update, build=build) == [True, True, False, True, True, False]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.ranks(2, 3, via=["mpi", "horovod"], job=False)
def test_random_surprises(seed):
    own = [name for name in SURPRISES if name not in ("alone", "numpy")]

    def update(net, optimizer, step):
        draw = random.Random(f"{seed} {step} {hvdrl.rank()}")
        [plain, lasting, never_zeroed, after_a_discarded_pass][seed](net, optimizer, step)
        if draw.random() < 0.05:
            SURPRISES[draw.choice(own)](net)
        if step % 7 < 2:
            clip_grad_norm_(net.parameters(), 0.1)

    assert set(compare(update, steps=80)) == {True, False}


def test_a_gradient_that_is_not_finite_is_traced():
    @hvdrl.distribute
    def train():
        policy = mlp(3, 16, 2)
        optimizer = torch.optim.SGD(policy.parameters())
        for step in range(1, 10):
            optimizer.zero_grad()
            broken = policy[2].bias.sum() * (torch.nan if (step, hvdrl.rank()) == (8, 1) else 0)
            (policy(samples(step, 3)).mean() + broken).backward()
            optimizer.step()

    message = r"^Rank 1 .* not finite at step 8, for policy\.2\.bias"
    with small_buckets(), early_sums() as fates, pytest.raises(hvdrl.SyncError, match=message):
        train()
    assert fates == [True] * 3


def test_a_failure_beside_sums_that_are_under_way():
    def update(net, optimizer, step):
        if (step, hvdrl.rank()) == (7, 1) and buffer.LARGE < 1000:
            raise ValueError("x")
        plain(net, optimizer, step)

    with suppress(ValueError, hvdrl.RankFailedError):
        compare(update, even=False)
        pytest.fail("The job went on.")
    assert compare(plain) == [True] * (STEPS - 5)


@pytest.mark.ranks(via=["nccl"], job=False)
def test_torchs_groups_sum_at_the_step():
    assert compare(clipped) == []


@pytest.mark.ranks(via=["mpi"], job=False)
def test_small_models_keep_their_single_sum():
    @hvdrl.distribute
    def train():
        net = mlp(3, 256, 256, 2)
        optimizer = torch.optim.SGD(net.parameters())
        for step in range(8):
            plain(net, optimizer, step)
            optimizer.step()
        return [param._post_accumulate_grad_hooks for param in net.parameters()]

    with early_sums() as fates:
        assert not any(train())
    assert fates == []


@pytest.mark.thorough
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.ranks(via=["mpi"], job=False)
def test_under_torch_compile(whole):
    def update(net, optimizer, x):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        clip_grad_norm_(net.parameters(), 0.01)
        net[0].weight.grad.data.mul_(1 + hvdrl.rank())

    compiled = torch.compile(update, backend="aot_eager")

    def run(net, optimizer, step):
        if not whole and step == 0:
            net.compile(backend="aot_eager")
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        (compiled if whole else update)(net, optimizer, samples(step, 3))

    assert compare(run) == [True] * (STEPS - 5)
