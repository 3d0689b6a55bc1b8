"""The Slurm allocation that this process is in, read from its variables."""

import os
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from hvdrl.errors import SetupError

_PATIENCE = 60


class Allocation(NamedTuple):
    """Both tables are by node, in the allocation's order."""

    job: str
    slots: dict[str, int]
    """Its GPUs, or else its tasks."""
    cores: dict[str, int]

    def spread(self, ranks: int) -> dict[str, int]:
        """Ranks fill the slots node by node. More than that are dealt out over the cores."""
        taken = dict.fromkeys(self.slots, 0)
        for node, slots in self.slots.items():
            taken[node] = min(slots, ranks - sum(taken.values()))
        for _ in range(ranks - sum(taken.values())):
            node = min(taken, key=lambda node: (taken[node] + 1) / self.cores[node])
            if taken[node] >= self.cores[node]:
                raise ValueError(
                    f"-np {ranks} is more than the {sum(self.cores.values())} cores of Slurm's job {self.job}. "
                    "Ask for more with --cpus-per-task, or start fewer ranks."
                )
            taken[node] += 1
        return {node: count for node, count in taken.items() if count}


def allocation(environment: Mapping[str, str] = os.environ) -> Allocation | None:
    """None outside Slurm."""
    job, listed = environment.get("SLURM_JOB_ID"), environment.get("SLURM_JOB_NODELIST")
    if not (job and listed):
        return None
    nodes = ask("scontrol", "show", "hostnames", listed).split()

    def by_node(*names: str) -> dict[str, int]:
        counts = per_node(next(filter(None, map(environment.get, names)), "1"))
        return {node: counts[min(place, len(counts) - 1)] for place, node in enumerate(nodes)}

    slots = by_node("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_TASKS_PER_NODE")
    cores = by_node("SLURM_JOB_CPUS_PER_NODE")
    return Allocation(job, slots, {node: max(cores[node], slots[node]) for node in nodes})


def per_node(text: str) -> list[int]:
    """Slurm writes 4, 4, 2 as `4(x2),2`, and may put a GPU's type before a count."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?(?:,|$)", text)
    return [int(count) for count, times in parts for _ in range(int(times or 1))] or [1]


def ask(*command: str) -> str:
    """The output of one of Slurm's commands."""
    try:
        ended = subprocess.run(
            command, capture_output=True, text=True, timeout=_PATIENCE, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(
            f"This is inside a Slurm job, but {command[0]} does not run ({error}). "
            "Put Slurm's commands on the PATH, or unset SLURM_JOB_ID to launch without Slurm."
        ) from None
    if ended.returncode:
        raise SetupError(f"`{' '.join(command)}` has failed: {ended.stderr.strip()}")
    return ended.stdout or ended.stderr


def requeue(job: str) -> bool:
    """Returns whether it has asked. A job that has been cancelled stays so, and Slurm requeues one that it preempts."""
    if ask("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() != "RUNNING":
        return False
    ask("scontrol", "requeue", job)
    return True
