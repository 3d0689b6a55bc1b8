"""The libraries and the launcher on a real GPU."""

import ctypes.util

import pytest
import torch

import hvdrl
from hvdrl.host import egl
from tests.gpu.support import needs_gpu, on_ranks, transports
from tests.support.models import assert_distinct
from tests.support.processes import gpu_variables, hvdrl_run, write_script
from tests.support.watching import every_step_compared

pytestmark = needs_gpu


@on_ranks
@transports("horovod", "nccl")
@pytest.mark.parametrize("name", ["CQL", "SAC", "DDPG"])
def test_d3rlpy(name, transport):
    from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, create

    algo = create(name).config.create(device="cuda:0")
    algo.fit(buffer(), n_steps=12, n_steps_per_epoch=6, callback=compare_ranks, **QUIET)
    assert {str(param.device) for param in algo.impl.policy.parameters()} == {hvdrl.device()}


@on_ranks
@pytest.mark.parametrize("name", ["SAC", "DDPG"])
def test_d3rlpys_compile_graph(name):
    """SAC steps its temperature inside the graph, and the rest outside."""
    from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, create, tensors

    algo, history = create(name, compile_graph=True).config.create(device="cuda:0"), []

    def watch(algo, epoch, step):
        compare_ranks(algo)
        history.append(tensors(algo))

    algo.fit(buffer(), n_steps=12, n_steps_per_epoch=6, callback=watch, **QUIET)
    assert algo.impl._compute_actor_grad._graph is not None
    before, after = history[-2:]
    moved = {key.partition(".")[0] for key in after if not torch.equal(before[key], after[key])}
    assert moved >= {"policy", "q_funcs", *(["log_temp"] if name == "SAC" else [])}


@on_ranks
def test_d3rlpy_prefetches_images_into_pinned_memory():
    import d3rlpy

    from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, spy_on_batches
    from tests.adapters.d3rlpy.test_sampler import episodes

    algo = d3rlpy.algos.SACConfig(batch_size=128).create(device="cuda:0")
    batches = spy_on_batches(algo)
    algo.fit(buffer(episodes("image", 0)), 6, 3, epoch_callback=compare_ranks, **QUIET)
    assert len(batches) == 6
    for batch in batches:
        assert torch.from_numpy(batch.observations).is_pinned()
        assert (batch.observations == [transition.observation for transition in batch.transitions]).all()


@on_ranks
@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
def test_stable_baselines3():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, seed=0, device="cuda:0")
    with every_step_compared(at_least=8):
        model.learn(128)
    assert str(model.policy.device) == hvdrl.device()
    assert_distinct(model.rollout_buffer.observations.tolist())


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


@pytest.mark.parametrize("via", ["mpi", "gloo"])
def test_a_launch_ends_while_its_graph_is_alive(launch, folder, via):
    source = """
    import torch, hvdrl
    w = torch.zeros(1, device="cuda", requires_grad=True)
    optimizer, graph = torch.optim.SGD([w], lr=1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (w * (1 + 2 * hvdrl.rank())).sum().backward()
        optimizer.step()
    graph.replay()
    print(w.item())
    """
    ended = launch(*hvdrl_run(2, via), write_script(folder, source), env=gpu_variables(2), timeout=60)
    assert (ended.code, ended.out, ended.left) == (0, "-2.0\n", []), ended


def test_egl_has_the_gpu():
    if not all(map(ctypes.util.find_library, ["EGL", "EGL_nvidia"])):
        pytest.skip("EGL's loader, or the driver's library for it, is not installed")
    found = [egl.variables(index) for index in range(torch.cuda.device_count())]
    assert len({own["EGL_DEVICE_ID"] for own in found}) == len(found)
