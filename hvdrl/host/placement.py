"""Where this process stands in the launch, read from the launcher's variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from hvdrl.errors import SetupError
from hvdrl.host.slurm import per_node


@dataclass(frozen=True)
class Placement:
    """The launcher, and this process's rank among all and on its host."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


# Each launcher's names for: rank, size, local rank, local size.
_LAUNCHERS = [
    ("gloo", "HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE"),
    (
        "mpi",
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("mpi", "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),
]
_OF_A_STEP = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")


def placement(environment: Mapping[str, str] = os.environ) -> Placement:
    """Read it from the launcher's variables. Without any, this is the only process."""
    for launcher, names in _LAUNCHERS:
        rank, size, local_rank, local_size = map(environment.get, names.split())
        if rank and size:
            local_rank = local_rank or environment.get("SLURM_LOCALID") or rank
            return Placement(launcher, int(rank), int(size), int(local_rank), int(local_size or 1))
    # An interactive shell is a step too, in which only the first task runs anything.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        rank, size, local_rank, node = (environment[f"SLURM_{name}"] for name in _OF_A_STEP)
        here = per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
        return Placement("mpi", int(rank), int(size), int(local_rank), here[min(int(node), len(here) - 1)])
    if "TORCHELASTIC_RUN_ID" in environment and environment.get("WORLD_SIZE", "1") != "1":
        raise SetupError(
            "This script was started by torchrun, where each process would train a model of its own. "
            f"Start it with `horovodrun -np {environment['WORLD_SIZE']} python ...` or `hvdrl run`."
        )
    return Placement()
