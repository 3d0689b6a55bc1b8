"""Keeps a rank to its part of the host while a job lasts: its threads, its children and its GPU's renderer."""

import os
import threading
from collections.abc import Callable

import torch
from threadpoolctl import threadpool_limits

from hvdrl.base.patches import Patches
from hvdrl.host import children, devices, egl
from hvdrl.host.devices import Hardware, thread_share
from hvdrl.host.workers import OnArrival
from hvdrl.intercept.spawning import send_to_spawned


def install(patches: Patches, hardware: list[Hardware], rank: int) -> None:
    """Limit the threads, tie the children to this rank, and point both, and EGL, at its GPU."""
    if "OMP_NUM_THREADS" not in os.environ:
        before, share = torch.get_num_threads(), thread_share(hardware, rank)
        torch.set_num_threads(min(before, share))
        patches.on_undo(lambda: torch.set_num_threads(before))
        patches.on_undo(threadpool_limits(share, user_api="blas").restore_original_limits)
    _tie_children(patches)
    if hardware[rank].gpu:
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
    send_to_spawned(patches, "gpu", lambda: OnArrival(devices.pin_when_cuda_starts))


def _tie_children(patches: Patches) -> None:
    """Have the kernel kill the children started from now on when this rank dies."""

    # The signal comes when the starting thread ends, so only the main thread's children can have it.
    def from_main_thread() -> bool:
        return threading.current_thread() is threading.main_thread()

    def fork(original: Callable[[], int]) -> int:
        tie = from_main_thread()
        pid = original()
        if pid == 0 and tie:
            children.die_with_parent()
        return pid

    patches.wrap(os, "fork", fork)
    send_to_spawned(
        patches, "tie", lambda: OnArrival(children.die_with_parent) if from_main_thread() else None
    )
