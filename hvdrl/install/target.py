"""What a Horovod wheel is tied to: one torch build, one Python and one MPI."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hvdrl.base import versions
from hvdrl.errors import SetupError
from hvdrl.install import toolkit

# Raise this when a patch or a build variable changes, so that cached wheels are rebuilt.
RECIPE = 3
NO_MPI = "nompi"

INSTALL = "Run `hvdrl install-horovod`, which builds it for the installed torch."
SYSTEM_PACKAGES = "sudo apt-get install -y g++ make libopenmpi-dev openmpi-bin"
CONDA_PACKAGES = "conda install -c conda-forge cxx-compiler make openmpi"


@dataclass(frozen=True)
class Target:
    """The environment that a wheel is built for."""

    torch: str
    cuda: str | None
    python: str
    mpi: str
    recipe: int = RECIPE
    why_no_nccl: str = ""

    @property
    def key(self) -> str:
        """Names the cache folder and, as a local version, the wheel."""
        ties = [self.torch, self.cuda, self.python, self.mpi, self.recipe]
        return hashlib.sha256(json.dumps(ties).encode()).hexdigest()[:12]


def current_target(with_mpi: bool = True, with_nccl: bool = True) -> Target:
    """MPI is left out where there is none, and NCCL where no CUDA toolkit fits torch."""
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    if not shutil.which(compiler):
        raise SetupError(
            f"Building Horovod needs {compiler}, which the PATH lacks. "
            f"On Debian or Ubuntu run: {SYSTEM_PACKAGES}. Without root: {CONDA_PACKAGES}"
        )
    import torch

    cuda = torch.version.cuda if with_nccl else None
    home, problem = toolkit.choose(cuda) if cuda else (None, "")
    return Target(
        torch=str(torch.__version__),
        cuda=cuda if home else None,
        python=f"{sysconfig.get_config_var('SOABI')} {' '.join(platform.libc_ver())}",
        mpi=(with_mpi and shutil.which("mpicxx") and mpi_version()) or NO_MPI,
        why_no_nccl=problem,
    )


def mpi_version() -> str | None:
    """Of the `mpirun` on the PATH, if it runs."""
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        command = ["mpirun", "--version"]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=30
        ).stdout.splitlines()[0]
    return None


def require_horovod() -> None:
    """Raise, with the command that installs it, if Horovod is missing."""
    if find_spec("horovod") is None:
        raise SetupError(f"Horovod is not installed. {INSTALL}")


def built_for_torch() -> str | None:
    """Read without importing Horovod, which crashes the process under some other torch builds."""
    with suppress(AttributeError, TypeError, OSError, ValueError):
        folder = Path(find_spec("horovod").origin).parent  # type: ignore[arg-type, union-attr]
        return json.loads((folder / "metadata.json").read_text()).get("pytorch")
    return None


def built_with_mpi() -> bool:
    """Read from the wheel's version, without importing Horovod."""
    return NO_MPI not in (versions.installed("horovod") or "")
