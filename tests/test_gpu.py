"""On a GPU. With two or more the gradients go through NCCL; with one the ranks share it."""

import ctypes.util

import pytest
import torch

import hvdrl
from hvdrl.comm import egl
from tests.support.models import assert_matches_one_process, assert_same_everywhere, mlp, of_rank, samples
from tests.support.processes import gpu_variables, hvdrl_run, write_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_gpus = pytest.mark.ranks(via=["mpi"], gpu=True)


def gpu_weight(*values):
    return torch.tensor(values, device=hvdrl.device(), requires_grad=True)


@on_gpus
@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_of_one_process(fused):
    def train(batch):
        net = mlp(3, 4, 1).to(hvdrl.device())
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01, fused=fused)
        for step in range(12):
            optimizer.zero_grad()
            net(batch(step, 3).cuda()).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
        return [param.cpu() for param in net.parameters()]

    assert_matches_one_process(train)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="ranks that share a GPU sum on the host")
@on_gpus
def test_a_step_does_not_wait_for_the_device():
    net = mlp(3, 1, dtype=torch.float32).cuda()
    optimizer = torch.optim.SGD(net.parameters())
    x = samples(0, 3, dtype=torch.float32).cuda()
    try:
        for step in range(5):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            net(x).sum().backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_everywhere(net)


@on_gpus
def test_fp16_compression():
    w = gpu_weight(0.0)
    optimizer = hvdrl.DistributedOptimizer(torch.optim.SGD([w], lr=1), compression="fp16")
    (w * of_rank(40_000.0, 60_000.0)).sum().backward()
    optimizer.step()
    assert w.item() == pytest.approx(-50_000, rel=1e-3)


@on_gpus
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    w, scaler = gpu_weight(0.0), torch.amp.GradScaler(init_scale=4.0)
    optimizer = torch.optim.SGD([w], lr=1)
    scaler.scale((w * of_rank(1.0, float("inf"))).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (w.item(), scaler.get_scale()) == (0, 2)


@pytest.mark.ranks(via=["mpi"], gpu=True, job=False)
def test_a_gradient_that_is_not_finite_is_traced_at_the_check():
    @hvdrl.distribute
    def train():
        w = gpu_weight(0.0)
        optimizer = torch.optim.SGD([w], lr=1)
        for step in range(1, 11):
            optimizer.zero_grad()
            (w * of_rank(1.0, float("nan") if step == 3 else 2.0)).sum().backward()
            optimizer.step()

    with pytest.raises(hvdrl.SyncError, match="Rank 1 computed a gradient that is not finite at step 3"):
        train()


@on_gpus
@pytest.mark.parametrize("name", ["CQL", "SAC", "DDPG"])
def test_d3rlpy(name):
    from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, create

    algo = create(name).config.create(device="cuda:0")
    algo.fit(buffer(), n_steps=12, n_steps_per_epoch=6, callback=compare_ranks, **QUIET)
    assert {str(param.device) for param in algo.impl.policy.parameters()} == {hvdrl.device()}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_cuda_0_is_each_ranks_own_gpu(launch, folder):
    source = """
    import torch, hvdrl
    device = torch.zeros(1, device="cuda:0").device
    print(len(set(hvdrl.gather(str(torch.cuda.get_device_properties(device).uuid)))))
    """
    ended = launch(*hvdrl_run(2), write_script(folder, source), env=gpu_variables(2))
    assert (ended.code, ended.out) == (0, "2\n"), ended


def test_more_ranks_than_gpus(launch, folder):
    one = gpu_variables(1)["CUDA_VISIBLE_DEVICES"].split(",")[0]
    ended = launch(*hvdrl_run(2), write_script(folder, ""), env={"CUDA_VISIBLE_DEVICES": one})
    assert (ended.code != 0, "would share the GPU" in ended.err) == (True, True), ended


@on_gpus
def test_d3rlpy_prefetches_images_into_pinned_memory():
    import d3rlpy

    from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, spy_on_batches
    from tests.adapters.d3rlpy.test_sampler import episodes

    algo = d3rlpy.algos.SACConfig(batch_size=128).create(device="cuda:0")
    batches = spy_on_batches(algo)
    algo.fit(buffer(episodes("image", 0)), 6, 3, epoch_callback=compare_ranks, **QUIET)
    for batch in batches:
        assert torch.from_numpy(batch.observations).is_pinned()
        assert (batch.observations == [transition.observation for transition in batch.transitions]).all()


def test_egl_has_the_gpu():
    if not ctypes.util.find_library("EGL_nvidia"):
        pytest.skip("the driver's EGL library is not installed")
    found = [egl.variables(index) for index in range(torch.cuda.device_count())]
    assert len({own["EGL_DEVICE_ID"] for own in found}) == len(found)
