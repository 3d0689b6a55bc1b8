"""Rank 1 lands on its own GPU, whoever starts the driver first. A stand-in plays a driver with two."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import hvdrl
from hvdrl.host import devices
from hvdrl.host.placement import Placement
from hvdrl.intercept import processes


class Driver:
    """Like CUDA, it reads CUDA_VISIBLE_DEVICES once, and has each new thread start on the first GPU."""

    def __init__(self, patch):
        self.gpus, self.thread = None, threading.local()
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "is_available", self.start)
        patch.setattr(torch.cuda, "set_device", lambda index: setattr(self.thread, "index", index))
        patch.setattr(devices, "_cuda_started", lambda: self.gpus is not None)
        patch.setattr(devices, "placement", lambda: Placement("mpi", 1, 2, 1, 2))
        devices.device.cache_clear()

    def start(self):
        self.gpus = self.gpus or os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return True

    def gpu_of(self, name):
        self.start()
        index = torch.device(name).index
        return self.gpus[getattr(self.thread, "index", 0) if index is None else index]


@pytest.fixture
def driver():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "first,second")
        patch.setenv(devices._OWN_GPU, "")
        patch.delenv(devices._OWN_GPU)
        yield Driver(patch)
    devices.device.cache_clear()


def in_worker():
    """What "cuda" and hvdrl.device() mean once the worker has started CUDA, which runs torch's queued calls."""
    with pytest.MonkeyPatch.context() as patch:
        driver = Driver(patch)
        driver.start()
        for call, _ in torch.cuda._queued_calls:
            if call is devices.device:
                call()
        return driver.gpu_of("cuda"), driver.gpu_of(hvdrl.device())


def test_before_the_driver_has_started_every_name_means_it(driver):
    assert [driver.gpu_of(name) for name in (hvdrl.device(), "cuda", "cuda:0")] == ["second"] * 3


def test_after_an_import_has_started_the_driver(driver):
    driver.start()
    assert [driver.gpu_of(name) for name in (hvdrl.device(), "cuda")] == ["second"] * 2


@pytest.mark.parametrize("started", [False, True])
def test_threads_and_spawned_workers_follow(driver, started):
    if started:
        driver.start()
    patches = hvdrl.Patches()
    if index := torch.device(hvdrl.device()).index:
        processes.follow_gpu(patches, index)
    try:
        with (
            ThreadPoolExecutor(1) as threads,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            found = threads.submit(driver.gpu_of, "cuda").result(), *pool.submit(in_worker).result(120)
    finally:
        patches.undo()
    assert found == ("second",) * 3


def test_an_agent_that_was_built_on_the_first_gpu_raises(driver):
    driver.start()
    devices.require_own_gpu({torch.device("cuda:1"), torch.device("cpu")})
    with pytest.raises(
        hvdrl.UnsupportedError, match=r"GPU is cuda:1, .* on cuda:0. .* device=hvdrl.device\(\)"
    ):
        devices.require_own_gpu({torch.device("cuda:0")})


@pytest.mark.ranks(via=["mpi"])
def test_the_libraries_take_cuda_0_for_the_ranks_own_gpu(monkeypatch):
    import d3rlpy
    from stable_baselines3.common import base_class

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(hvdrl, "device", lambda: "cuda:1")
        found = [str(base_class.get_device(name)) for name in ("auto", "cuda", "cuda:0", "cuda:2", "cpu")]
        assert found == ["cuda:1", "cuda:1", "cuda:1", "cuda:2", "cpu"]
        assert d3rlpy.algos.SACConfig().create(device="cuda:0")._device == "cuda:1"
