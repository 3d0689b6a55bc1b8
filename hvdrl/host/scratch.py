"""A launch's temporary folders: each rank's, and one for Open MPI's temporary files and shared memory.

Open MPI names those by the host and by mpirun's process id. Two containers can have both in common.
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from hvdrl.base import environment
from hvdrl.host.exits import SUPERVISOR

_FOLDER = "_HVDRL_SCRATCH"
_FOR_MPIRUN = ("OMPI_MCA_orte_local_tmpdir_base", "PRTE_MCA_prte_local_tmpdir_base")
_IN_MEMORY = "/dev/shm"


@contextmanager
def provided() -> Iterator[None]:
    """Around the launcher. The ranks on other hosts keep Open MPI's defaults."""
    parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="hvdrl-mpi-", dir=parent, ignore_cleanup_errors=True) as folder:
        own = dict.fromkeys(_FOR_MPIRUN, folder)
        # Open MPI refuses this setting beside a general one.
        chosen = {"OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"} & os.environ.keys()
        with environment.variables({_FOLDER: folder}), environment.defaults({} if chosen else own):
            yield


def enter_rank() -> None:
    """mpirun hands its ranks that folder as the general setting, so they must not see the local one too."""
    for name in _FOR_MPIRUN:
        if os.environ.get(name) == os.environ.get(_FOLDER):
            os.environ.pop(name, None)


def rank_variables() -> dict[str, str]:
    """For a rank that is about to start MPI."""
    folder = os.environ.get(_FOLDER, "")
    names = ["OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"]
    return dict.fromkeys(names, folder) if os.path.isdir(folder) else {}


def for_rank() -> str:
    """A new folder, whose name tells `hvdrl run` that it is its job's."""
    return os.path.realpath(tempfile.mkdtemp(prefix=f"hvdrl-files-{os.environ.get(SUPERVISOR, '')}-"))


def remove_for_ranks(supervisor: str) -> None:
    """Once every process of a launch has gone, those of its ranks on this host that were killed."""
    for name in glob.glob(f"hvdrl-files-{supervisor}-*", root_dir=tempfile.gettempdir()):
        shutil.rmtree(os.path.join(tempfile.gettempdir(), name), ignore_errors=True)
