"""What a Horovod wheel is tied to: one torch build, one Python and one MPI."""

import hashlib
import json
import platform
import shutil
import subprocess
import sysconfig
from dataclasses import asdict, dataclass

from hvdrl.errors import SetupError

# Raise this when a patch or a build variable changes, so that cached wheels are rebuilt.
RECIPE = 1

SYSTEM_PACKAGES = "sudo apt-get install -y g++ make cmake libopenmpi-dev openmpi-bin"


@dataclass(frozen=True)
class Target:
    torch: str
    cuda: str | None
    python: str
    mpi: str
    recipe: int = RECIPE

    @property
    def key(self) -> str:
        """Names the cache folder and, as a local version, the wheel."""
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:12]


def current_target() -> Target:
    missing = [tool for tool in ("c++", "make", "cmake", "mpicxx", "mpirun") if not shutil.which(tool)]
    if missing:
        raise SetupError(
            f"Building Horovod needs {', '.join(missing)}, which the PATH lacks. "
            f"On Debian or Ubuntu run: {SYSTEM_PACKAGES}"
        )
    import torch

    mpi = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, check=True).stdout
    return Target(
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        python=f"{sysconfig.get_config_var('SOABI')} {' '.join(platform.libc_ver())}",
        mpi=mpi.splitlines()[0],
    )
