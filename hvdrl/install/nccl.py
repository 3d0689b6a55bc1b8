"""The build variables that give Horovod NCCL, for a CUDA build of torch."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from hvdrl.errors import SetupError


def build_variables(cuda_version: str, scratch: Path) -> dict[str, str]:
    home = toolkit()
    if home is None:
        raise SetupError(
            f"torch is built for CUDA {cuda_version}, so NCCL needs that CUDA toolkit, and none was found. "
            "Install it and set CUDA_HOME. Or add --without-nccl, and gradients go through the host's memory."
        )
    variables = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_CUDA_HOME": home,
        "CUDA_HOME": home,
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


def toolkit() -> str | None:
    named = [os.environ.get("HOROVOD_CUDA_HOME"), os.environ.get("CUDA_HOME")]
    homes = [Path(name) for name in named if name]
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    for home in [*homes, Path("/usr/local/cuda")]:
        if (home / "bin" / "nvcc").exists() and (home / "include" / "cuda_runtime.h").exists():
            return str(home)
    return None


def _torch_nccl() -> Path | None:
    spec = find_spec("nvidia")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        if Path(folder, "nccl", "lib", "libnccl.so.2").exists():
            return Path(folder, "nccl")
    return None
