"""Gives each rank its own GPU and its share of the host's cores."""

import ctypes
import functools
import os
import socket
from collections import defaultdict
from typing import NamedTuple

import torch

from hvdrl.comm.children import is_child
from hvdrl.comm.placement import placement
from hvdrl.errors import SetupError

_CUDA_NOT_INITIALIZED = 3


class Seat(NamedTuple):
    """What a rank runs on."""

    host: str
    cores: frozenset[int]
    gpu: str | None
    gpu_expected: bool


@functools.cache
def device() -> str:
    """This rank's GPU, else `"cpu:0"`. The first call pins the GPU."""
    place = placement()
    count = torch.cuda.device_count()  # Asks NVML, and leaves CUDA unstarted.
    index = place.local_rank % count if count and place.size > 1 else 0
    if index and not _cuda_started():
        # With this rank's GPU first, "cuda" and "cuda:0" both mean it. A child inherits the order.
        if not is_child():
            os.environ["CUDA_VISIBLE_DEVICES"] = own_gpu_first(
                os.environ.get("CUDA_VISIBLE_DEVICES"), count, index
            )
        index = 0
    if not torch.cuda.is_available():
        return "cpu:0"
    if place.size > 1:
        torch.cuda.set_device(index)
    return f"cuda:{index}"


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


def own_seat() -> Seat:
    gpu = str(torch.cuda.get_device_properties(device()).uuid) if device() != "cpu:0" else None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        expected = torch.version.cuda is not None and os.path.exists("/dev/nvidiactl")
    else:
        expected = visible.strip() not in ("", "-1", "NoDevFiles")
    return Seat(socket.gethostname(), frozenset(os.sched_getaffinity(0)), gpu, expected)


def check_seats(seats: list[Seat], share_gpus: bool) -> None:
    users = defaultdict(list)
    for rank, seat in enumerate(seats):
        if seat.gpu:
            users[seat.gpu].append(rank)
    for rank, seat in enumerate(seats):
        if not seat.gpu and (seat.gpu_expected or users):
            raise SetupError(
                f"Rank {rank} on {seat.host} should have a GPU, but torch {torch.__version__} cannot use CUDA "
                "there and would train on the CPU. Check that torch is a CUDA build and that the driver is new "
                "enough for it (`nvidia-smi`). To train on CPUs, set CUDA_VISIBLE_DEVICES to an empty value."
            )
    for gpu, ranks in users.items():
        if len(ranks) > 1 and not share_gpus:
            raise SetupError(
                f"Ranks {ranks} on {seats[ranks[0]].host} would share the GPU {gpu}. "
                "Start one rank per GPU, or set share_gpus=True (HVDRL_SHARE_GPUS=1)."
            )


def thread_share(seats: list[Seat], rank: int) -> int:
    """This rank's cores, divided among the ranks that may run on them."""
    own = seats[rank]
    rivals = sum(seat.host == own.host and not seat.cores.isdisjoint(own.cores) for seat in seats)
    return max(1, len(own.cores) // rivals)
