"""Loads and starts Horovod and mpi4py, with errors that name the fix."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from hvdrl.base import environment
from hvdrl.errors import SetupError
from hvdrl.host import scratch
from hvdrl.host.placement import Placement
from hvdrl.install.target import INSTALL, built_for_torch


def import_horovod() -> ModuleType:
    """Return `horovod.torch`, or raise with the command that builds it."""
    if (built_for := built_for_torch()) not in (None, torch.__version__):
        raise SetupError(
            f"Horovod was built for torch {built_for}, and this is {torch.__version__}. {INSTALL}"
        )
    try:
        import horovod.torch as hvd
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("horovod")
        cause = "is not installed" if missing else f"does not load with torch {torch.__version__} ({error})"
        raise SetupError(f"Horovod {cause}. {INSTALL}") from None
    if not hasattr(hvd, "init"):
        raise SetupError(f"Horovod was built without PyTorch support. {INSTALL}")
    return hvd


def gpu_settings(spare_core: bool) -> dict[str, str]:
    """Horovod's variables for sums on GPUs: they return once queued, and its thread looks for them often.

    A short cycle keeps that thread busy. Without a core of its own it slows the whole step.
    """
    return {"HOROVOD_ENABLE_ASYNC_COMPLETION": "1"} | ({"HOROVOD_CYCLE_TIME": "0.1"} if spare_core else {})


def start_horovod(hvd: ModuleType, settings: Mapping[str, str] = {}) -> None:
    """Start it with these variables, except where the user has set them."""
    # The watchdog reports waits and only `timeout` ends them, so Horovod's own limits are lifted.
    defaults = {"HOROVOD_STALL_CHECK_DISABLE": "1", "HOROVOD_GLOO_TIMEOUT_SECONDS": str(14 * 86400)}
    with environment.defaults({**defaults, **settings}):
        hvd.init()


def import_mpi(place: Placement) -> ModuleType:
    """mpi4py starts MPI, so that Horovod can be restarted without ending it."""
    if not any(name in os.environ for name in ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")):
        raise SetupError(
            f"srun has started {place.size} tasks that MPI cannot join, and each would train a model of its own. "
            "Use `srun --mpi=pmix`, or leave srun out: `hvdrl run train.py` takes the whole allocation."
        )
    crowded = place.local_size > len(os.sched_getaffinity(0))
    # By default, Open MPI sends an early sum whole through a tree, which takes several times the bytes.
    settings = {"OMPI_MCA_coll_libnbc_iallreduce_algorithm": "rabenseifner"} | scratch.rank_variables()
    MPI = _import_mpi4py(settings | ({"OMPI_MCA_mpi_yield_when_idle": "1"} if crowded else {}))
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise SetupError("This MPI lacks MPI_THREAD_MULTIPLE. Start the job with `horovodrun --gloo`.")
    return MPI


def mpi_library() -> str:
    """The name of the MPI that mpi4py finds, which is not started."""
    with suppress(SetupError):
        import_horovod()
    version = _import_mpi4py({"MPI4PY_RC_INITIALIZE": "0"}).Get_library_version()
    return " ".join(version.splitlines()[0].partition(",")[0].split())


def _import_mpi4py(variables: dict[str, str]) -> ModuleType:
    """On the MPI that Horovod has loaded. By itself mpi4py would prefer the system's to conda's."""
    loaded = re.search(
        r"/.*/libmpi\.so[.\d]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE
    )
    with environment.defaults(variables | ({"MPI4PY_LIBMPI": loaded[0]} if loaded else {})):
        from mpi4py import MPI
    return MPI
