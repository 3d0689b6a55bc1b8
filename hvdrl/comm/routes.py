"""Chooses what carries the gradients, and says why."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from hvdrl.errors import UnsupportedError
from hvdrl.host.devices import Hardware


class Means(NamedTuple):
    """What the launch has."""

    mpi: bool
    gpu: bool
    shared_gpu: bool
    horovod_nccl: bool
    torch_nccl: bool
    elastic: bool


class Route(NamedTuple):
    """The transport for each type of device, with its name and its reason for the start summary."""

    cpu: Literal["mpi4py", "horovod", "torch"]
    gpu: Literal["host", "horovod", "torch"]
    """With "host", a GPU's gradients are copied to the host and go the way of the CPU's."""
    name: str
    reason: str
    no_capture: str
    """Why a CUDA graph cannot hold a sum on this route. Empty if it can, through torch's NCCL."""

    @property
    def uses_horovod(self) -> bool:
        return "horovod" in (self.cpu, self.gpu)


def choose(transport: str, halves: bool, means: Means) -> Route:
    """`halves` says that gradients travel as 16-bit floats, which MPI cannot add."""
    no_torch = ""
    if means.elastic:
        no_torch = "torch's process group cannot follow the ranks of an elastic job"
    elif means.gpu and not means.torch_nccl:
        no_torch = "this torch was built without NCCL"
    asked = f"as transport={transport!r} asks"
    if transport == "nccl":
        if no_torch:
            raise UnsupportedError(f"transport='nccl' cannot be used: {no_torch}. Leave the option out.")
        name = f"torch.distributed ({'NCCL' if means.gpu else 'Gloo'})"
        return Route("torch", "torch" if means.gpu else "host", name, asked, "")

    no_capture = no_torch if transport == "auto" else f"transport={transport!r} is set. Use 'auto' or 'nccl'"
    if not means.mpi:
        on_cpus = Route("horovod", "host", "Horovod (Gloo)", "since the launch is without MPI", no_capture)
    elif halves or transport == "horovod":
        on_cpus = Route("horovod", "host", "Horovod (MPI)", "since MPI cannot add 16-bit floats", no_capture)
    else:
        on_cpus = Route("mpi4py", "host", "mpi4py", "the fastest on CPUs", no_capture)
    if not means.gpu:
        return on_cpus if transport == "auto" else on_cpus._replace(reason=asked)

    through_host = on_cpus._replace(name=f"{on_cpus.name} through the host's memory")
    lacking = "since Horovod was built without NCCL"
    if transport == "host":
        return through_host._replace(reason=asked)
    if transport == "auto" and means.shared_gpu:
        return through_host._replace(reason="since ranks share a GPU")
    if means.horovod_nccl:
        reason = "the default for eager steps on GPUs" if transport == "auto" else asked
        return on_cpus._replace(gpu="horovod", name="Horovod (NCCL)", reason=reason)
    if transport == "auto" and not no_torch:
        return on_cpus._replace(gpu="torch", name="torch.distributed (NCCL)", reason=lacking)
    return through_host._replace(reason=lacking)


def shares_a_gpu(hardware: Sequence[Hardware]) -> bool:
    """As NCCL sees it, which takes ranks with different values of NCCL_HOSTID for different hosts."""
    places = [(entry.gpu, entry.nccl_host) for entry in hardware if entry.gpu]
    return len(set(places)) < len(places)


def nccl_advice(hardware: Sequence[Hardware]) -> str:
    """What to try when NCCL fails or hangs."""
    general = "NCCL_DEBUG=INFO shows what NCCL does, and transport='host' (HVDRL_TRANSPORT=host) avoids it."
    for entry in hardware:
        if len({other.gpu for other in hardware if other.host == entry.host}) > entry.visible_gpus:
            return (
                f"The ranks on {entry.host} cannot see each other's GPUs, as under Slurm's --gpus-per-task, which "
                "can break NCCL's peer-to-peer set-up. Ask for --gpus-per-node instead, or add --gpu-bind=none, "
                f"or set NCCL_P2P_DISABLE=1 and NCCL_SHM_DISABLE=1. {general}"
            )
    return general
