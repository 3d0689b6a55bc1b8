"""Builds the Horovod wheel once per target, and installs it from the cache."""

import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

from hvdrl.install import installer, nccl, source
from hvdrl.install.installer import Say
from hvdrl.install.target import NO_MPI, Target

# The wheel is built without isolation, against this torch, so its build needs these installed.
BUILD_REQUIREMENTS = ["setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "cffi", "packaging"]
BUILD_VARIABLES = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}


def install(target: Target, cache: Path, force: bool, sdist: Path | None, say: Say) -> None:
    """Make the installed Horovod the one built for this torch, Python and MPI."""
    if target.why_no_nccl:
        say(f"Horovod goes without NCCL, and GPU jobs use torch's own: {target.why_no_nccl}")
    if not force and _installed_version() == f"{source.VERSION}+{_label(target)}":
        say(f"Horovod {source.VERSION} is already installed for torch {target.torch}.")
        return
    folder = cache.resolve() / f"horovod-{target.key}"
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    pip = partial(installer.run, log=log, say=say)
    if target.mpi == NO_MPI:
        say(
            "Without MPI, ranks talk through Gloo, which is slower on CPUs. With Open MPI on the PATH, run this again."
        )
    pip("install", *BUILD_REQUIREMENTS)
    wheel = next(folder.glob("*.whl"), None)
    if force or wheel is None:
        say(f"Building Horovod {source.VERSION} for torch {target.torch}: a few minutes. Log: {log}")
        wheel = _build(target, folder, sdist, pip)
    else:
        say(f"Using the cached wheel {wheel}")
    pip("install", "--no-deps", "--force-reinstall", wheel)
    say(f"Installed Horovod {source.VERSION} for torch {target.torch}.")


def _label(target: Target) -> str:
    return f"hvdrl{target.key}" + f".{NO_MPI}" * (target.mpi == NO_MPI)


def _installed_version() -> str | None:
    """Of this environment's own. One that it shares with another has no `horovodrun` here."""
    own = metadata.distributions(name="horovod", path=[sysconfig.get_path("platlib")])
    return next((found.version for found in own), None)


def _build(target: Target, folder: Path, sdist: Path | None, pip: Callable[..., None]) -> Path:
    with tempfile.TemporaryDirectory(prefix="hvdrl-horovod-") as name:
        scratch = Path(name)
        variables = {
            **BUILD_VARIABLES,
            **(nccl.build_variables(target.cuda, scratch) if target.cuda else {}),
            **_mpi_variables(target),
            "HOROVOD_LOCAL_VERSION": _label(target),
            "MAKEFLAGS": _make_flags(),
        }
        tree = source.unpack(sdist or source.fetch(scratch, pip), scratch)
        source.patch(tree, target.torch, bool(target.cuda))
        if not shutil.which(os.environ.get("HOROVOD_CMAKE", "cmake")):
            pip("install", "--target", scratch / "tools", "cmake")
            variables["HOROVOD_CMAKE"] = str(scratch / "tools/cmake/data/bin/cmake")
        if not shutil.which("make"):
            pip("install", "--target", scratch / "ninja", "ninja")
            variables |= {
                "CMAKE_GENERATOR": "Ninja",
                "CMAKE_BUILD_PARALLEL_LEVEL": variables["MAKEFLAGS"].removeprefix("-j").strip(),
                "NINJA_STATUS": "[%p] ",
                "PATH": f"{scratch / 'ninja/bin'}{os.pathsep}{os.environ['PATH']}",
            }
        pip("wheel", "-v", "--no-deps", "--no-build-isolation", "-w", scratch, tree, variables=variables)
        (built,) = scratch.glob("*.whl")
        # Renamed into place, so that an interrupted copy is never taken for a wheel.
        return Path(shutil.copy(built, folder / f"{os.getpid()}.part")).replace(folder / built.name)


def _mpi_variables(target: Target) -> dict[str, str]:
    if target.mpi == NO_MPI:
        return {"HOROVOD_WITHOUT_MPI": "1"}
    # conda-forge's `mpicxx` calls conda's own compiler, which need not be installed.
    return {"HOROVOD_WITH_MPI": "1", "OMPI_CXX": os.environ.get("OMPI_CXX") or os.environ.get("CXX") or "c++"}


def _make_flags() -> str:
    """An outer make's own flags are not passed on."""
    jobs = re.search(r"-j ?\d+", os.environ.get("MAKEFLAGS", ""))
    return jobs[0] if jobs else f"-j{len(os.sched_getaffinity(0))}"
