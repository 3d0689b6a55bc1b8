"""The Slurm allocation that this process is in, from its variables and from `scontrol`."""

import os
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from packaging.version import Version

from hvdrl.errors import SetupError

_PATIENCE = 60
_NODES = re.compile(r"^\s*Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(.*)$", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?(?::|\(CNT:)(\d+)(?=[(),]|$)")


class Allocation(NamedTuple):
    """The tables are by node, in the allocation's order."""

    job: str
    slots: dict[str, int]
    """Its GPUs, or else its tasks."""
    cores: dict[str, int]
    gpus: dict[str, int]
    """Of the nodes that have any."""

    @property
    def is_here(self) -> bool:
        """Whether this process runs on a node with slots. `salloc` may leave a shell elsewhere."""
        return os.environ.get("SLURMD_NODENAME") in self.slots

    def spread(self, ranks: int) -> dict[str, int]:
        """Ranks fill the slots node by node. More than that are dealt out over the cores."""
        taken = dict.fromkeys(self.slots, 0)
        for node, slots in self.slots.items():
            taken[node] = min(slots, ranks - sum(taken.values()))
        for _ in range(ranks - sum(taken.values())):
            node = min(taken, key=lambda node: (taken[node] + 1) / self.cores[node])
            if taken[node] >= self.cores[node]:
                cores = sum(self.cores[node] for node in taken)
                raise ValueError(
                    f"-np {ranks} is more than the {cores} cores of Slurm's job {self.job}. "
                    "Ask for more with --cpus-per-task, or start fewer ranks."
                )
            taken[node] += 1
        return {node: count for node, count in taken.items() if count}


def allocation(environment: Mapping[str, str] = os.environ) -> Allocation | None:
    """None outside Slurm."""
    job, listed = environment.get("SLURM_JOB_ID"), environment.get("SLURM_JOB_NODELIST")
    if not (job and listed):
        return None
    nodes = _names(listed)

    def by_node(name: str) -> dict[str, int]:
        counts = per_node(environment.get(name, "1"))
        return {node: counts[min(place, len(counts) - 1)] for place, node in enumerate(nodes)}

    # No variable has these: each describes one node, or the request, and `salloc` sets fewer of them.
    found = gpus_by_nodes(ask("scontrol", "--details", "show", "job", job))
    by_name = {node: count for group, count in found.items() for node in _names(group)}
    gpus = {node: by_name[node] for node in nodes if node in by_name}
    slots, cores = gpus or by_node("SLURM_TASKS_PER_NODE"), by_node("SLURM_JOB_CPUS_PER_NODE")
    return Allocation(job, slots, {node: max(cores[node], slots.get(node, 0)) for node in nodes}, gpus)


def gpus_by_nodes(details: str) -> dict[str, int]:
    """From the lines of a job's details, such as `Nodes=a[1-2] ... GRES=gpu:a100:2(IDX:0-1)`."""
    counts = {nodes: sum(map(int, _GPUS.findall(held.strip()))) for nodes, held in _NODES.findall(details)}
    return {nodes: count for nodes, count in counts.items() if count}


def _names(listed: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", listed).split() if "[" in listed else listed.split(",")


def per_node(text: str) -> list[int]:
    """Slurm writes 4, 4, 2 as `4(x2),2`."""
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


def release() -> Version:
    """Slurm's own, such as 24.11."""
    return Version(re.findall(r"\d+\.\d+", ask("srun", "--version"))[0])


def requeue(job: str) -> bool:
    """Returns whether the job goes back to the queue. One that has been cancelled stays so."""
    if ask("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() != "RUNNING":
        return False
    if not _is_requeued_anyway(job):
        ask("scontrol", "requeue", job)
    return True


def _is_requeued_anyway(job: str) -> bool:
    """24.11 requeues a job that ends in its grace time. If it is also asked to, it runs the job once too often."""
    fields = ask("squeue", "--noheader", f"--jobs={job}", "--Format=PreemptTime,Partition:100").split()
    if release() < Version("24.11") or not fields[0][0].isdigit():
        return False
    return "REQUEUE" in ask("sinfo", "--noheader", f"--partition={fields[1]}", "--format=%M")
