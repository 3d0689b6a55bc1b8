"""Each rank gets its own GPU and its share of the cores."""

import os

import pytest
import torch

import hvdrl
from hvdrl.host.devices import Hardware, check_hardware, own_gpu_first, thread_share


def entry(gpu=None, host="a", cores=range(8), expected=False):
    return Hardware(host, frozenset(cores), gpu, expected)


def test_a_ranks_gpu_comes_first():
    assert own_gpu_first(None, 4, 2) == "2,3,0,1"
    assert own_gpu_first("GPU-x, 5,7", 3, 1) == "5,7,GPU-x"


def test_two_ranks_share_a_gpu_only_by_leave():
    hardware = [entry("x"), entry("y"), entry("x")]
    with pytest.raises(
        hvdrl.SetupError, match=r"Ranks \[0, 2\] on a would share the GPU x.* share_gpus=True"
    ):
        check_hardware(hardware, share_gpus=False)
    check_hardware(hardware, share_gpus=True)


@pytest.mark.parametrize("hardware", [[entry("x"), entry()], [entry(), entry(expected=True)]])
def test_a_silent_fall_back_to_the_cpu_raises(hardware):
    with pytest.raises(hvdrl.SetupError, match=r"Rank 1 on a should have a GPU.*nvidia-smi"):
        check_hardware(hardware, share_gpus=True)


def test_cores_are_divided_among_a_hosts_ranks():
    hardware = [entry(), entry(host="b"), entry(), entry(), *[entry(host="c", cores=[0])] * 2]
    assert [thread_share(hardware, rank) for rank in range(6)] == [2, 8, 2, 2, 1, 1]


@pytest.mark.ranks
def test_threads_in_a_job():
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert torch.get_num_threads() <= int(os.environ.get("OMP_NUM_THREADS", share))
