"""Horovod's source release: fetched, checked, unpacked and patched."""

import hashlib
import tarfile
from collections.abc import Callable
from pathlib import Path

from packaging.version import Version

from hvdrl.errors import SetupError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


def fetch(folder: Path, pip: Callable[..., None]) -> Path:
    """Download the sdist through pip's configured index."""
    # pip runs an sdist's setup.py to read its metadata; given a hash, it checks the file first.
    requirement = folder / "horovod.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    pip(
        "download",
        "--no-deps",
        "--no-build-isolation",
        "--no-binary=horovod",
        "-r",
        requirement,
        "-d",
        folder,
    )
    return folder / f"horovod-{VERSION}.tar.gz"


def unpack(sdist: Path, folder: Path) -> Path:
    """Check the file's hash, unpack it, and return the source's folder."""
    found = hashlib.sha256(sdist.read_bytes()).hexdigest()
    if found != SHA256:
        raise SetupError(
            f"{sdist} is not the Horovod {VERSION} release: its sha256 is {found}, not {SHA256}. "
            "Download it again, and check which index pip uses (`pip config list`)."
        )
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / f"horovod-{VERSION}"


def patch(source: Path, torch_version: str, cuda: bool) -> None:
    """Fit the build to today's torch, Python and Open MPI, and have the launcher give all ranks one hash seed."""
    torch_standard = 20 if Version(torch_version).release >= (2, 14) else 17
    edits = [
        ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
        ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", f"CMAKE_CXX_STANDARD {torch_standard}"),
        ("setup.py", "'RelWithDebInfo'", "'Release'"),
        ("setup.py", "make_args.append('VERBOSE=1')", "pass"),  # Ninja would take it for a target.
        (
            "horovod/runner/js_run.py",
            "from distutils.spawn import find_executable",
            "from shutil import which as find_executable",
        ),
        # Ranks then list a set of strings in one order. Only their launcher is in time to see to that.
        (
            "horovod/runner/launch.py",
            "def run_commandline():\n",
            "def run_commandline():\n    os.environ['PYTHONHASHSEED'] = os.environ.get('PYTHONHASHSEED') or '0'\n",
        ),
    ]
    # Open MPI 5 reads these flags only with two dashes.
    edits += [
        ("horovod/runner/mpi_run.py", f"'-{flag} ", f"'--{flag} ")
        for flag in ("bind-to", "map-by", "rank-by", "mca")
    ]
    if cuda:
        # Containers often have only the driver's versioned name.
        edits.append(("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'))
        # The nvcc on the PATH may be another toolkit's.
        edits.append(("cmake/build_utils.py", "['nvcc', cuda_nvcc]", "[cuda_nvcc]"))
    else:  # Any toolkit on the machine would turn it on.
        edits.append(("cmake/Modules/FindPytorch.cmake", "(CUDA_HOME is not None)", "False"))
    for name, old, new in edits:
        path = source / name
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
