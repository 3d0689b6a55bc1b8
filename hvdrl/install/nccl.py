"""The build variables that give Horovod NCCL, for a CUDA build of torch."""

import os
from importlib.util import find_spec
from pathlib import Path

from hvdrl.errors import SetupError
from hvdrl.install import toolkit


def build_variables(cuda_version: str, scratch: Path) -> dict[str, str]:
    """Point the build at the toolkit and at torch's NCCL. Links are made in `scratch`."""
    home, problem = toolkit.choose(cuda_version)
    if home is None:
        raise SetupError(problem)
    variables = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_CUDA_HOME": str(home),
        "CUDA_HOME": str(home),
    }
    nccl = _torch_nccl()
    if nccl and "HOROVOD_NCCL_HOME" not in os.environ:
        # Linking against torch's own NCCL keeps one copy in the process. Its wheel has no libnccl.so.
        links = scratch / "nccl"
        (links / "lib").mkdir(parents=True)
        (links / "include").symlink_to(nccl / "include")
        (links / "lib" / "libnccl.so").symlink_to(nccl / "lib" / "libnccl.so.2")
        variables["HOROVOD_NCCL_HOME"] = str(links)
    return variables


def _torch_nccl() -> Path | None:
    spec = find_spec("nvidia")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        if Path(folder, "nccl", "lib", "libnccl.so.2").exists():
            return Path(folder, "nccl")
    return None
