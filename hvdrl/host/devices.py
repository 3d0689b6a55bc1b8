"""Gives each rank its own GPU and its share of the host's cores."""

import ctypes
import functools
import os
import socket
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hvdrl.base.frames import call_site
from hvdrl.errors import SetupError, UnsupportedError
from hvdrl.host.placement import placement

_CUDA_NOT_INITIALIZED = 3
_OWN_GPU = "_HVDRL_OWN_GPU"


class Hardware(NamedTuple):
    """What a rank runs on."""

    host: str
    cores: frozenset[int]
    gpu: str | None
    gpu_expected: bool
    visible_gpus: int = 0
    nccl_host: str = ""


@functools.cache
def device() -> str:
    """This rank's GPU, else `"cpu:0"`. The first call pins the GPU."""
    place = placement()
    count = torch.cuda.device_count()  # Asks NVML, and leaves CUDA unstarted.
    index = _choose_gpu(place.local_rank, count) if count and place.size > 1 else 0
    if not torch.cuda.is_available():
        return "cpu:0"
    if place.size > 1:
        torch.cuda.set_device(index)
    return f"cuda:{index}"


def _choose_gpu(local_rank: int, count: int) -> int:
    """A child process inherits both the order of the GPUs and the choice, so it numbers them as its rank does."""
    if _OWN_GPU not in os.environ:
        index = local_rank % count
        if index and not _cuda_started():
            # With this rank's GPU first, "cuda" and "cuda:0" both mean it.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"], index = own_gpu_first(visible, count, index), 0
        os.environ[_OWN_GPU] = str(index)
    return int(os.environ[_OWN_GPU]) % count


def pin_when_cuda_starts() -> None:
    """In a worker, where it makes "cuda" mean the rank's GPU. One that never uses CUDA pays nothing for it."""
    torch.cuda._lazy_call(device)


def require_own_gpu(used: Iterable[torch.device]) -> None:
    """Raise if any of these is another rank's GPU."""
    if elsewhere := {str(found) for found in used if found.type == "cuda"} - {device()}:
        raise UnsupportedError(
            f"{call_site()}: this rank's GPU is {device()}, but the optimizer has parameters on {min(elsewhere)}. "
            "Build the model or agent with device=hvdrl.device(), or start the script with `hvdrl run`, under "
            "which 'cuda' and 'cuda:0' are each rank's own GPU."
        )


def own_gpu_first(visible: str | None, count: int, index: int) -> str:
    """The others stay visible, because NCCL needs them for peer-to-peer copies."""
    gpus = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    return ",".join(gpus[index:] + gpus[:index])


def _cuda_started() -> bool:
    """Whether the driver has read CUDA_VISIBLE_DEVICES, as it does at `torch.cuda.is_available()`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED


def own_hardware() -> Hardware:
    """Describe this rank, for the others."""
    gpu = str(torch.cuda.get_device_properties(device()).uuid) if device() != "cpu:0" else None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        expected = torch.version.cuda is not None and os.path.exists("/dev/nvidiactl")
    else:
        expected = visible.strip() not in ("", "-1", "NoDevFiles")
    cores, count = frozenset(os.sched_getaffinity(0)), torch.cuda.device_count()
    return Hardware(socket.gethostname(), cores, gpu, expected, count, os.environ.get("NCCL_HOSTID", ""))


def check_hardware(hardware: list[Hardware], share_gpus: bool) -> None:
    """Raise if a rank would fall back to the CPU, or share a GPU without leave."""
    users = defaultdict(list)
    for rank, entry in enumerate(hardware):
        if entry.gpu:
            users[entry.gpu].append(rank)
    for rank, entry in enumerate(hardware):
        if not entry.gpu and (entry.gpu_expected or users):
            raise SetupError(
                f"Rank {rank} on {entry.host} should have a GPU, but torch {torch.__version__} cannot use CUDA "
                "there and would train on the CPU. Check that torch is a CUDA build and that the driver is new "
                "enough for it (`nvidia-smi`). To train on CPUs, set CUDA_VISIBLE_DEVICES to an empty value."
            )
    for gpu, ranks in users.items():
        if len(ranks) > 1 and not share_gpus:
            raise SetupError(
                f"Ranks {ranks} on {hardware[ranks[0]].host} would share the GPU {gpu}. "
                "Start one rank per GPU, or set share_gpus=True (HVDRL_SHARE_GPUS=1)."
            )


def thread_share(hardware: list[Hardware], rank: int) -> int:
    """This rank's cores, divided among the ranks that may run on them."""
    own = hardware[rank]
    rivals = sum(entry.host == own.host and not entry.cores.isdisjoint(own.cores) for entry in hardware)
    return max(1, len(own.cores) // rivals)
