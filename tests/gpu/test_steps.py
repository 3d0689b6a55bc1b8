"""Eager steps on the GPU's route."""

import math
import operator
import re
import time
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hvdrl
from hvdrl.host import cuda
from tests.gpu.support import (
    HAS_GPU,
    needs_gpu,
    never_waiting,
    on_ranks,
    on_ranks_without_job,
    own,
    side_stream,
    transports,
    weight,
)
from tests.support.models import assert_matches_one_process, assert_same_everywhere, mlp, of_rank, samples
from tests.support.watching import early_sums, every_step_compared, small_buckets

pytestmark = pytest.mark.usefixtures("device")
every_transport = transports("horovod", "nccl", "host")


@on_ranks
@every_transport
@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_of_one_process(device, transport, fused):
    def train(batch):
        net = mlp(3, 4, 1).to(device)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01, fused=fused)
        for step in range(12):
            optimizer.zero_grad(set_to_none=step < 6)
            net(batch(step, 3).to(device)).square().mean().backward()
            clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
        return [param.cpu() for param in net.parameters()]

    assert_matches_one_process(train)


@on_ranks
@transports("horovod", "nccl")
@pytest.mark.parametrize("closure", [False, True])
def test_a_step_does_not_wait_for_the_device(device, transport, closure):
    net = mlp(3, 1, dtype=torch.float32).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    x = samples(0, 3, dtype=torch.float32).to(device)

    def backward():
        optimizer.zero_grad()
        loss = net(x).square().sum()
        loss.backward()
        clip_grad_norm_(net.parameters(), 1)
        return loss

    def step():
        return optimizer.step(backward) if closure else (backward(), optimizer.step())[0]

    step()
    with never_waiting():
        losses = [step() for _ in range(5)]
    assert_same_everywhere([*net.parameters(), *(losses if closure else ())])
    with pytest.raises(RuntimeError, match="synchronizing"), never_waiting():
        losses[0].item()


@needs_gpu
@on_ranks
@transports("horovod", "nccl")
@pytest.mark.parametrize("aside", [False, True])
def test_the_host_runs_ahead_of_the_sum(transport, aside):
    """torch's debug mode cannot see a wait inside Horovod or NCCL, nor a sum that overtakes its gradient."""
    w, factor = weight(0.0), own(1.0, 3.0)
    optimizer = torch.optim.SGD([w], lr=1)

    def step(cycles):
        optimizer.zero_grad()
        torch.cuda._sleep(cycles)
        (w * factor).sum().backward()
        optimizer.step()
        return torch.cuda.current_stream().query()

    with side_stream() if aside else torch.cuda.stream(None):
        step(1), step(1)
        assert not step(10**9)
    assert w.item() == -6


@on_ranks
@every_transport
def test_the_summary_names_the_transport_and_why(transport, capfd):
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    (w * own(1.0, 3.0)).sum().backward()
    optimizer.step()
    on_gpus = {
        "horovod": "Horovod (NCCL)",
        "nccl": "torch.distributed (NCCL)",
        "host": "through the host's memory",
    }
    on_cpus = {"horovod": "Horovod (MPI)", "nccl": "torch.distributed (Gloo)", "host": "mpi4py"}
    name = (on_gpus if HAS_GPU else on_cpus)[transport]
    assert f"{name}, as transport='{transport}' asks" in hvdrl.gather(capfd.readouterr().err)[0]
    assert w.item() == -2


@on_ranks
@every_transport
def test_fp16_compression(transport):
    w = weight(0.0)
    optimizer = hvdrl.DistributedOptimizer(torch.optim.SGD([w], lr=1), compression="fp16")
    (w * of_rank(40_000.0, 60_000.0)).sum().backward()
    optimizer.step()
    assert w.item() == pytest.approx(-50_000, rel=1e-3)


@on_ranks_without_job
@every_transport
def test_a_rank_that_has_finished_adds_zeros(transport):
    w = weight(0.0)

    @hvdrl.distribute
    def train():
        optimizer = torch.optim.SGD([w], lr=1)
        for _ in range(of_rank(5, 3)):
            optimizer.zero_grad()
            (w * of_rank(1, 3)).sum().backward()
            optimizer.step()

    train()
    assert w.item() == -8


@on_ranks
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_model_that_visits_the_host_between_steps(device, set_to_none):
    net = torch.nn.Linear(1, 1, bias=False, device=device)
    optimizer, start = torch.optim.SGD(net.parameters(), lr=1), net.weight.item()
    for _ in range(4):
        optimizer.zero_grad(set_to_none)
        net(own([1.0], [3.0])).sum().backward()
        optimizer.step()
        assert_same_everywhere(net)
        net.to("cpu", torch.float64).to(device, torch.float32)
    assert net.weight.item() == pytest.approx(start - 8)


@on_ranks
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips(device, fused):
    w, scaler = weight(0.0), torch.amp.GradScaler(torch.device(device).type, init_scale=4.0)
    optimizer = torch.optim.SGD([w], lr=1, fused=fused)
    for gradient in (torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale((w * of_rank(1.0, gradient)).sum()).backward()
        scaler.unscale_(optimizer)
        w.grad.mul_(2)
        scaler.step(optimizer)
        scaler.update()
    hvdrl.assert_in_sync()
    assert (w.item(), scaler.get_scale()) == (-4, 2)


@on_ranks
def test_lightning_skips_the_same_steps_on_all_ranks(device):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(3, 4, 1, dtype=torch.float32)

        def training_step(self, batch):
            assert batch.device == torch.empty(0, device=device).device
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.DataLoader(samples(0, 3, rank=0, count=64, dtype=torch.float32), batch_size=4)
    module, quiet = (
        Regression(),
        {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False},
    )
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=2.0**30)
    precision = MixedPrecision("16-mixed", torch.device(device).type, scaler)
    trainer = lightning.Trainer(max_epochs=4, accelerator="auto", plugins=[precision], **quiet)
    with every_step_compared(at_least=8) as stepped:
        trainer.fit(module, data)
    skipped = 30 - math.log2(scaler.get_scale())  # Each overflow skips a step, and halves the scale.
    assert (skipped > 0, len(stepped) + skipped) == (True, 32)
    assert_same_everywhere(module)


@on_ranks
@transports("auto", "horovod")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_early_sum_takes_the_steps_of_one_process(device, transport, set_to_none):
    def train(batch):
        net = mlp(3, 16, 16, 1).to(device)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step, x in enumerate([batch(step, 3).to(device) for step in range(9)]):
            with never_waiting() if step > 5 else nullcontext():
                optimizer.zero_grad(set_to_none)
                net(x).square().mean().backward()
                clip_grad_norm_(net.parameters(), 0.1)
                optimizer.step()
        return [param.cpu() for param in net.parameters()]

    with small_buckets(), early_sums() as fates:
        assert_matches_one_process(train)
    assert fates == [True] * 4


@on_ranks_without_job
def test_a_gradient_of_an_early_sum_that_is_not_finite_is_traced(device):
    @hvdrl.distribute
    def train():
        policy = mlp(3, 16, 2).to(device)
        optimizer = torch.optim.SGD(policy.parameters())
        for step in range(1, 11):
            optimizer.zero_grad()
            broken = policy[2].bias.sum() * (torch.nan if (step, hvdrl.rank()) == (8, 1) else 0)
            (policy(samples(step, 3).to(device)).mean() + broken).backward()
            optimizer.step()

    message = r"^Rank 1 .* not finite at step 8, for policy\.2\.bias"
    with small_buckets(), early_sums() as fates, pytest.raises(hvdrl.SyncError, match=message):
        train()
    assert fates == [True] * 5


@on_ranks
@pytest.mark.parametrize("held", [False, True])
def test_an_edit_after_a_clip_that_no_version_counter_shows(device, held):
    w = torch.nn.Parameter(weight(0.0))
    optimizer = torch.optim.SGD([w], lr=1)
    (w * own(1.0, 3.0)).sum().backward()
    before = w.grad if held else None
    clip_grad_value_([w], 1)
    operator.attrgetter("data")(before if held else w.grad).add_(own(0.0, 4.0))
    optimizer.step()
    assert w.item() == -3


@on_ranks
def test_outputs_whose_memory_the_compiler_takes_back(device):
    """As torch.compile(mode="reduce-overhead") does to those of its first two calls, when the next one starts."""
    nets = [torch.nn.Linear(1, 1, bias=False, device=device) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), lr=1) for net in nets]
    starts = [net.weight.item() for net in nets]
    for _ in range(7):
        for net, optimizer in zip(nets, optimizers, strict=True):
            optimizer.zero_grad()
            net.output = net(own([1.0], [3.0]))
            loss = net.output.sum()
            loss.backward()
            optimizer.step()
            for output in (loss, net.output):
                output.untyped_storage().resize_(0)
                if output.is_cuda:  # torch's CPU build lacks this.
                    torch._C._set_storage_data_ptr_access_error_msg(output.untyped_storage()._cdata, "freed")
            net.weight.grad.untyped_storage().resize_(0)
    assert [net.weight.item() for net in nets] == pytest.approx([start - 14 for start in starts])


def skip(w):
    return clip_grad_norm_([w], 100).isfinite()


def clip_by_value(w):
    clip_grad_value_([w], 5)
    return True


def mend_unseen(w):
    clip_grad_norm_([w], 100)
    w.grad.data.nan_to_num_(7)
    return True


@on_ranks
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(("before_step", "result"), [(skip, -2), (clip_by_value, -7), (mend_unseen, -9)])
def test_a_gradient_that_is_skipped_or_mended_is_no_fault(before_step, result, on_host, monkeypatch):
    if on_host:
        monkeypatch.setattr(cuda, "is_queued", lambda tensor: False)
    w = torch.zeros(1, device="cpu" if on_host else hvdrl.device(), requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    for gradient in (torch.inf, 3.0):
        optimizer.zero_grad()
        (w * of_rank(1.0, gradient)).sum().backward()
        if before_step(w):
            optimizer.step()
    hvdrl.assert_in_sync()
    assert w.item() == result


@on_ranks_without_job
@pytest.mark.parametrize("clip", [False, True])
def test_a_gradient_that_is_not_finite_is_traced_at_the_check(clip):
    @hvdrl.distribute
    def train():
        first, second = weight(*[0.0] * 9), weight(0.0, 0.0)
        optimizer = torch.optim.SGD([first, second], lr=1)
        for step in range(1, 11):
            optimizer.zero_grad()
            (first.square().sum() + second[0] * of_rank(1.0, torch.nan if step == 3 else 2.0)).backward()
            if clip:
                clip_grad_norm_([first, second], 1)
            optimizer.step()

    with pytest.raises(
        hvdrl.SyncError, match=r"^Rank 1 computed .* not finite at step 3, for .*(second|\[1\])"
    ):
        train()


@on_ranks_without_job
def test_a_sum_that_the_device_does_not_finish_is_reported(capfd, monkeypatch):
    @hvdrl.distribute(warn_after=0.3)
    def train():
        w, factor = weight(0.0), own(1.0, 3.0)
        optimizer = torch.optim.SGD([w], lr=1)
        for stall in (False, True):
            optimizer.zero_grad()
            (w * factor).sum().backward()
            if stall and HAS_GPU:
                torch.cuda._sleep(4 * 10**9)
            elif stall:
                end = time.monotonic() + 2
                monkeypatch.setattr(cuda, "marker", lambda device, end=end: lambda: time.monotonic() > end)
            optimizer.step()
        time.sleep(2)
        return w.item()

    assert train() == -4
    report = r"has waited \d+ s to step optimizer 1.* its GPU has not finished the sum"
    assert re.search(report, capfd.readouterr().err)


class Moments(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"n": (), "centre": (3,), "spread": (3,), "level": (3,)}.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, x):
        total, gap = self.n + len(x), x.mean(0) - self.centre
        squares = (
            self.spread * self.n + x.var(0, correction=0) * len(x) + gap.square() * self.n * len(x) / total
        )
        self.n, self.centre, self.spread = total, self.centre + gap * len(x) / total, squares / total
        self.level.lerp_(x.mean(0) + 3, 0.05)
        return x


@on_ranks
@transports("horovod", "nccl")
def test_state_is_merged_at_each_step_without_waiting_for_the_device(device, transport):
    net = torch.nn.Sequential(Moments(), torch.nn.BatchNorm1d(3), mlp(3, 1, dtype=torch.float32)).to(device)
    optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.1), []
    for step in range(30):
        x = samples(step, 3, dtype=torch.float32).to(device)
        with never_waiting() if step >= 20 else nullcontext():
            optimizer.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()
        seen += [samples(step, 3, rank, dtype=torch.float32) for rank in range(2)]
        if step >= 16:
            assert_same_everywhere(net)
    rows = torch.cat(seen)
    found = [net[0].n.item(), *net[0].centre.tolist(), *net[0].spread.tolist()]
    assert found == pytest.approx(
        [240, *rows.mean(0).tolist(), *rows.var(0, correction=0).tolist()], abs=1e-5
    )
