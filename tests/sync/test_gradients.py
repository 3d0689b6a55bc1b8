"""Each step uses the mean of the ranks' gradients. The values here are worked out by hand."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hvdrl
from hvdrl.comm.lockstep import Lockstep
from tests.support.models import (
    assert_matches_one_process,
    assert_same_everywhere,
    mlp,
    of_rank,
    samples,
    weight,
)

pytestmark = pytest.mark.ranks(via=["mpi", "horovod", "gloo", "nccl"])


def backward(tensor, *gradients):
    (tensor * torch.tensor(of_rank(*gradients), dtype=tensor.dtype)).sum().backward()


@pytest.fixture
def sums(monkeypatch):
    """Grows by one entry with each reduction."""
    seen = []
    original = Lockstep._start_sums
    monkeypatch.setattr(Lockstep, "_start_sums", lambda *a: seen.append(len(a[2])) or original(*a))
    return seen


def test_step_uses_the_mean():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=0.5)
    backward(w, [1], [2])
    optimizer.step()
    assert w.tolist() == [-0.75]


@pytest.mark.parametrize("by_name", [False, True])
def test_norm_clip_acts_on_the_mean(by_name, sums):
    w = weight(0.0, 0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    backward(w, [3, 0], [0, 4])
    norm = (clip_grad_norm_ if by_name else torch.nn.utils.clip_grad_norm_)([w], 1)
    optimizer.step()
    assert norm.item() == 2.5
    assert w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)
    assert sums == [1]


def test_value_clip_acts_on_the_mean():
    w = weight(0.0, 0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    backward(w, [3, 1.5], [0, -1])
    clip_grad_value_(w, 1)
    optimizer.step()
    assert w.tolist() == [-1, -0.25]


def test_norm_and_clip_as_two_calls():
    w = weight(0.0, 0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    backward(w, [3, 0], [0, 4])
    norm = nn.utils.get_total_norm([w.grad])
    nn.utils.clip_grads_with_norm_([w], 1, norm)
    optimizer.step()
    assert norm.item() == 2.5
    assert w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)


def test_a_clip_of_only_the_parameters_that_have_a_gradient():
    trunk, head = weight(0.0), weight(0.0)
    optimizer = torch.optim.SGD([trunk, head], lr=1)
    of_rank(3 * trunk + 8 * head, 3 * trunk).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_([p for p in (trunk, head) if p.grad is not None], 1)
    optimizer.step()
    assert (norm.item(), trunk.item(), head.item()) == pytest.approx((5, -0.6, -0.8))


def test_one_clip_over_two_optimizers():
    a, b = weight(0.0), weight(0.0)
    optimizers = [torch.optim.SGD([a], lr=1), torch.optim.SGD([b], lr=1)]
    backward(a, [3], [0])
    backward(b, [0], [4])
    assert clip_grad_norm_([a, b], 1).item() == 2.5
    for optimizer in optimizers:
        optimizer.step()
    assert [a.item(), b.item()] == pytest.approx([-0.6, -0.8], abs=1e-6)


def test_a_head_used_on_one_rank():
    body, head = weight(0.0), weight(0.0)
    optimizer = torch.optim.SGD([body, head], lr=1)
    backward(body, [1], [3])
    if hvdrl.rank() == 0:
        (2 * head).sum().backward()
    optimizer.step()
    assert (head.grad.item(), head.item(), body.item()) == (1, -1, -2)


def test_a_head_used_on_no_rank_does_not_decay():
    body, head = weight(1.0), weight(1.0)
    optimizer = torch.optim.AdamW([body, head], weight_decay=0.5)
    backward(body, [1], [3])
    optimizer.step()
    assert head.grad is None
    assert head.item() == 1
    assert body.item() < 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_actor_loss_through_the_critic_is_forgotten(set_to_none):
    actor, critic = weight(1.0), weight(2.0)
    actor_optimizer, critic_optimizer = torch.optim.SGD([actor], lr=1), torch.optim.SGD([critic], lr=1)
    (actor * critic * of_rank(1, 3)).sum().backward()
    actor_optimizer.step()
    critic_optimizer.zero_grad(set_to_none)
    backward(critic, [1], [0])
    critic_optimizer.step()
    assert (actor.item(), critic.item()) == (-3, 1.5)


def test_two_backward_passes_are_reduced_once(sums):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    backward(w, [1], [2])
    backward(w, [10], [20])
    optimizer.step()
    assert (w.item(), sums) == (-16.5, [1])


def test_a_backward_pass_after_a_clip_is_averaged_too():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    backward(w, [2], [6])
    clip_grad_value_([w], 1)
    if hvdrl.rank() == 1:
        (10 * w).sum().backward()
    optimizer.step()
    assert w.item() == -6


def test_two_optimizers_a_shared_encoder_and_clipping():
    def train(batch):
        encoder, actor, critic = mlp(3, 8), mlp(8, 8, 2), mlp(10, 8, 1)
        actor_side, critic_side = nn.ModuleList([encoder, actor]), nn.ModuleList([encoder, critic])
        optimizers = [torch.optim.Adam(side.parameters(), lr=0.01) for side in (critic_side, actor_side)]
        for step in range(12):
            x = batch(step, 6)
            observation, action, reward = x[:, :3], x[:, 3:5], x[:, 5:]
            for optimizer, side in zip(optimizers, (critic_side, actor_side), strict=True):
                state = encoder(observation)
                value = critic(torch.cat([state, actor(state) if side is actor_side else action], 1))
                optimizer.zero_grad()
                (-value if side is actor_side else (value - reward) ** 2).mean().backward()
                assert clip_grad_norm_(side.parameters(), 0.05) > 0.05
                optimizer.step()
        return [*encoder.parameters(), *actor.parameters(), *critic.parameters()]

    assert_matches_one_process(train)


def test_a_bare_tensor_and_a_module_without_input():
    class Temperature(nn.Module):
        def __init__(self):
            super().__init__()
            self.parameter = nn.Parameter(torch.tensor(float(hvdrl.rank())))

        def forward(self):
            return self.parameter

    log_alpha, temperature = weight(of_rank(5.0, 7.0)), Temperature()
    optimizer = torch.optim.SGD([log_alpha, *temperature.parameters()], lr=1)
    ((log_alpha.sum() + temperature()) * of_rank(1, 2)).backward()
    optimizer.step()
    assert (log_alpha.item(), temperature.parameter.item()) == (3.5, -1.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_other_dtypes_beside_float64(dtype):
    low, high = torch.zeros(3, dtype=dtype, requires_grad=True), weight(0.0)
    optimizer = torch.optim.SGD([low, high], lr=1)
    ((low.real.sum() + high.sum() * (1 + 2**-40)) * of_rank(1, 2)).backward()
    optimizer.step()
    assert low.tolist() == [-1.5] * 3
    assert high.item() == -1.5 * (1 + 2**-40)


def test_hand_written_edits_see_the_mean_after_synchronize(sums):
    w = weight(0.0)
    optimizer = hvdrl.DistributedOptimizer(torch.optim.SGD([w], lr=1))
    backward(w, [3], [-2])
    optimizer.synchronize()
    w.grad.clamp_(-1, 1)
    with optimizer.skip_synchronize():
        optimizer.step()
    assert (w.item(), sums) == (-0.5, [1])


def test_gradients_assigned_by_hand():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(2):
        w.grad = torch.tensor([of_rank(1.0, 2.0)], dtype=torch.float64)
        optimizer.step()
    w.grad.data.fill_(of_rank(10.0, 20.0))
    optimizer.step()
    assert w.item() == -18


def test_a_gradient_that_is_not_finite_is_traced():
    policy = mlp(2, 1)
    optimizer = torch.optim.Adam(policy.parameters())
    with pytest.raises(hvdrl.SyncError, match=r"^Rank 1 .* not finite at step 3, for policy\.0\.weight"):
        for step in range(1, 5):
            optimizer.zero_grad()
            (
                policy(samples(step, 2)).mean() * (torch.nan if (step, hvdrl.rank()) == (3, 1) else 1)
            ).backward()
            clip_grad_norm_(policy.parameters(), 1)
            optimizer.step()
    assert all(param.isfinite().all() for param in policy.parameters())


def test_a_script_may_skip_a_step_whose_norm_is_not_finite():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    for gradients in [([1], [torch.inf]), ([1], [2])]:
        optimizer.zero_grad()
        backward(w, *gradients)
        if clip_grad_norm_([w], 100).isfinite():
            optimizer.step()
    assert w.item() == -1.5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copied_optimizer_is_distributed_too(clone):
    net = mlp(2, 1)
    net, optimizer = clone((net, hvdrl.DistributedOptimizer(torch.optim.Adam(net.parameters(), lr=0.1))))
    before = net[0].weight.clone()
    for step in range(3):
        optimizer.zero_grad()
        net(samples(step, 2)).square().mean().backward()
        clip_grad_norm_(net.parameters(), 0.01)
        assert_same_everywhere([param.grad for param in net.parameters()])
        optimizer.step()
    assert_same_everywhere(net)
    assert not torch.equal(before, net[0].weight)


@pytest.mark.parametrize("hold", [lambda g: g, torch.Tensor.detach, lambda g: g.view(-1), torch.Tensor.numpy])
@pytest.mark.parametrize("from_step", [0, 3])
def test_a_gradient_that_the_script_keeps_and_writes_into(hold, from_step):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(from_step):
        backward(w, [1], [-1])
        optimizer.step()
    backward(w, [1], [3])
    kept = hold(w.grad)
    for scale in (1, 10, 100):
        kept[0] = scale * of_rank(1, 3)
        optimizer.step()
    assert (w.item(), kept[0]) == (-222, 200)


def test_gradients_that_are_views_of_the_scripts_own_buffer():
    a, b, flat = weight(0.0), weight(0.0), torch.zeros(2, dtype=torch.float64)
    optimizer = torch.optim.SGD([a, b], lr=1)
    a.grad, b.grad = flat.split(1)
    for scale in (1, 10, 100):
        flat.fill_(scale * of_rank(1, 3))
        optimizer.step()
    assert (a.item(), b.item()) == (-222, -222)


@pytest.mark.parametrize("from_step", [1, 3])
def test_an_old_gradient_keeps_its_values(from_step):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(from_step):
        optimizer.zero_grad(set_to_none=False)
        backward(w, [1], [3])
        optimizer.step()
    old = w.grad
    optimizer.zero_grad()
    backward(w, [10], [30])
    optimizer.step()
    assert (old.item(), w.grad.item()) == (2, 20)


def test_gradients_that_last_share_the_buffers_memory():
    net = mlp(2, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for step in range(2):
        optimizer.zero_grad(set_to_none=False)
        net(samples(step, 2)).sum().backward()
        optimizer.step()
    assert len({param.grad.untyped_storage().data_ptr() for param in net.parameters()}) == 1


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_model_that_changes_its_dtype_between_steps(set_to_none):
    net = nn.Linear(1, 1, bias=False)
    optimizer, start = torch.optim.SGD(net.parameters(), lr=1), net.weight.item()
    for step in range(7):
        optimizer.zero_grad(set_to_none)
        backward(net.weight, [1], [3])
        optimizer.step()
        assert_same_everywhere(net)
        if step >= 2:
            net.double()
        if step in (2, 3, 5):
            net.float()
    assert net.weight.item() == pytest.approx(start - 14)


def test_gradients_that_cannot_be_written_to():
    a, b = weight(0.0, 0.0), weight(0.0)
    optimizer = torch.optim.SGD([a, b], lr=1)
    (a.grad,) = torch.autograd.grad(a.sum() * of_rank(1, 3), a)
    with torch.inference_mode():
        b.grad = torch.full_like(b, of_rank(10, 30))
    assert (a.grad.stride(), b.grad.is_inference()) == ((0,), True)
    optimizer.step()
    assert (a.tolist(), b.item()) == ([-2, -2], -20)


EDITS = {
    "in_place": lambda w: w.grad.data.add_(hvdrl.rank()),
    "rebound": lambda w: setattr(w.grad, "data", w.grad.data + hvdrl.rank()),
    "numpy": lambda w: w.grad.numpy().__iadd__(hvdrl.rank()),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.ranks(via=["mpi"])
def test_an_edit_after_a_clip_that_no_version_counter_shows(edit, keep):
    w = weight(0.0, 0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    for step in range(1, 5):
        optimizer.zero_grad(set_to_none=not keep)
        backward(w, [3, 0], [0, 4])
        torch.nn.utils.clip_grad_norm_([w], 1)
        EDITS[edit](w)
        optimizer.step()
        assert w.tolist() == pytest.approx([-1.1 * step, -1.3 * step], abs=1e-5)
        assert_same_everywhere([w])
