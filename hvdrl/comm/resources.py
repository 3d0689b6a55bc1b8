"""Keeps a rank to its part of the host while a job lasts: its threads, its children and its GPU's renderer."""

import os
import threading
from collections.abc import Callable

import torch
from threadpoolctl import threadpool_limits

from hvdrl.comm import children, devices, egl
from hvdrl.comm.devices import Seat, thread_share
from hvdrl.plugins.patches import Patches


def confine(patches: Patches, seats: list[Seat], rank: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        before, share = torch.get_num_threads(), thread_share(seats, rank)
        torch.set_num_threads(min(before, share))
        patches.on_undo(lambda: torch.set_num_threads(before))
        patches.on_undo(threadpool_limits(share, user_api="blas").restore_original_limits)
    children.tie_children(patches)
    if seats[rank].gpu:
        index = torch.device(devices.device()).index
        patches.set_variables(egl.variables(index))
        if index:
            follow_gpu(patches, index)


def follow_gpu(patches: Patches, index: int) -> None:
    """Where the rank's GPU is not the first, on which every new thread and spawned worker would start."""
    pid = os.getpid()

    def start(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        run = thread.run

        def run_on_own_gpu() -> None:
            vars(thread).pop("run", None)
            torch.cuda.set_device(index)
            run()

        if os.getpid() == pid:  # A forked child cannot use CUDA.
            vars(thread)["run"] = run_on_own_gpu
        original(thread)

    patches.wrap(threading.Thread, "start", start)
    children.call_in_spawned(patches, devices.pin_when_cuda_starts)
