"""Finds the CUDA toolkit that can compile against this torch."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

USUAL_FOLDER = Path("/usr/local")


class Choice(NamedTuple):
    """The toolkit's folder, or the reason why there is none."""

    home: Path | None
    problem: str = ""
    """Why there is none, and what to do about it."""


def choose(cuda_version: str) -> Choice:
    """The first toolkit of torch's major version. Another major version would put two runtimes in a process."""
    major = cuda_version.partition(".")[0]
    rejected = []
    for home in dict.fromkeys(_candidates(major)):
        if not (home / "bin" / "nvcc").exists():
            continue
        release = _release(home / "bin" / "nvcc")
        if release is None:
            rejected.append(f"the nvcc in {home} does not run")
        elif release.partition(".")[0] != major:
            rejected.append(f"the toolkit in {home} is for CUDA {release}")
        elif not _has_headers(home):
            rejected.append(f"the toolkit in {home} lacks cuda_runtime.h (conda has it in cuda-cudart-dev)")
        else:
            return Choice(home)
    return Choice(
        None,
        f"torch is built for CUDA {cuda_version}, and {', and '.join(rejected) or 'no CUDA toolkit was found'}. "
        f"For Horovod's own NCCL, set CUDA_HOME to a CUDA {major} toolkit and run this again.",
    )


def _candidates(major: str) -> Iterator[Path]:
    """A toolkit that the user names is the only one."""
    if named := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        yield Path(named)
        return
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path(sys.prefix)
    yield (USUAL_FOLDER / "cuda").resolve()
    yield from sorted(USUAL_FOLDER.glob(f"cuda-{major}*"), reverse=True)


def _release(nvcc: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=30).stdout
        if found := re.search(r"release (\d+\.\d+)", text):
            return found[1]
    return None


def _has_headers(home: Path) -> bool:
    """conda keeps them under `targets` alone."""
    target = "sbsa" if platform.machine() == "aarch64" else platform.machine()
    return any(
        (root / "include/cuda_runtime.h").exists() for root in (home, home / f"targets/{target}-linux")
    )
