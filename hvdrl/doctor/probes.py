"""Questions that may crash or hang the process that asks them, so each gets its own: `main` prints the answer."""

import json
import os
import sys
from typing import Any


def torch() -> dict[str, Any]:
    """What torch knows of its build and the GPUs."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": torch.version.cuda, "gpus": [torch.cuda.get_device_name(index) for index in range(count)]}


def horovod() -> list[str]:
    """The back ends that Horovod was built with."""
    from hvdrl.comm.library import import_horovod

    hvd = import_horovod()
    return [name for name in ("MPI", "Gloo", "NCCL") if getattr(hvd, f"{name.lower()}_built")()]


def mpi4py() -> str:
    """The MPI that mpi4py loads."""
    from hvdrl.comm.library import mpi_library

    return mpi_library()


def adapters() -> list[str]:
    """Each one's supported versions."""
    from importlib import metadata

    from hvdrl.job.registry import GROUP

    return sorted(entry.load().requires for entry in metadata.entry_points(group=GROUP))


def store() -> bool:
    """Raises unless the tracking store answers."""
    from hvdrl.report.tracking_store import open_store

    open_store(os.environ["MLFLOW_TRACKING_URI"])
    return True


def step() -> dict[str, Any]:
    """On each rank of a job."""
    import torch

    import hvdrl
    from hvdrl.comm import world

    weight = torch.full([1], float(hvdrl.rank()), device=hvdrl.device(), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    (weight * (1 + hvdrl.rank())).sum().backward()
    optimizer.step()
    connection = world.connect()
    return {"weights": hvdrl.gather(weight.item()), "transport": connection and connection.route.name}


def main() -> None:
    """Run the probe that the command line names, and print its answer as JSON."""
    print(f"\n{json.dumps(globals()[sys.argv[1]]())}")


if __name__ == "__main__":
    main()
