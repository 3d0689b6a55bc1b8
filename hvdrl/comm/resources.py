"""Keeps a rank to its part of the host while a job lasts: its threads, its children and its GPU's renderer."""

import os

import torch
from threadpoolctl import threadpool_limits

from hvdrl.comm import children, egl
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
        patches.set_variables(egl.variables(torch.cuda.current_device()))
