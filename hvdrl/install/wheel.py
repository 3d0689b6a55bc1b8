"""Builds the Horovod wheel once per target, and installs it from the cache."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

from hvdrl.errors import SetupError
from hvdrl.install import nccl, source
from hvdrl.install.target import Target, current_target

Say = Callable[[str], None]

# The wheel is built without isolation, against this torch, so its build needs these installed.
BUILD_REQUIREMENTS = ["setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "cffi", "packaging"]
BUILD_VARIABLES = {
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_MPI": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}
PERCENT = re.compile(r"\[ *(\d+)%\]")


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdrl"


def install(cache: Path, force: bool, say: Say) -> None:
    """Make the installed Horovod the one built for this torch, Python and MPI."""
    target = current_target()
    if not force and _installed_version() == f"{source.VERSION}+{_label(target)}":
        say(f"Horovod {source.VERSION} is already installed for torch {target.torch}.")
        return
    folder = cache.resolve() / f"horovod-{target.key}"
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    pip = partial(_pip, log=log, say=say)
    pip("install", *BUILD_REQUIREMENTS)
    wheel = next(folder.glob("*.whl"), None)
    if force or wheel is None:
        say(f"Building Horovod {source.VERSION} for torch {target.torch}: a few minutes. Log: {log}")
        wheel = _build(target, folder, pip)
    else:
        say(f"Using the cached wheel {wheel}")
    pip("install", "--no-deps", "--force-reinstall", wheel)
    say(f"Installed Horovod {source.VERSION} for torch {target.torch}.")


def _label(target: Target) -> str:
    return f"hvdrl{target.key}"


def _installed_version() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


def _build(target: Target, folder: Path, pip: Callable[..., None]) -> Path:
    with tempfile.TemporaryDirectory(prefix="hvdrl-horovod-") as name:
        scratch = Path(name)
        variables = {
            **BUILD_VARIABLES,
            **(nccl.build_variables(target.cuda, scratch) if target.cuda else {}),
            "HOROVOD_LOCAL_VERSION": _label(target),
            "MAKEFLAGS": f"-j{len(os.sched_getaffinity(0))}",
        }
        tree = source.unpack(source.fetch(scratch, pip), scratch)
        source.patch(tree, target.torch)
        pip("wheel", "-v", "--no-deps", "--no-build-isolation", "-w", scratch, tree, variables=variables)
        (built,) = scratch.glob("*.whl")
        # Renamed into place, so that an interrupted copy is never taken for a wheel.
        return Path(shutil.copy(built, folder / f"{os.getpid()}.part")).replace(folder / built.name)


def _pip(*arguments: str | Path, log: Path, say: Say, variables: dict[str, str] | None = None) -> None:
    """Run pip with its output in the log, and show the compiler's progress in steps of a tenth."""
    shown = 0
    errors = []
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            [sys.executable, "-m", "pip", *map(str, arguments)],
            env={**os.environ, **(variables or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if re.search(r"\berror\b[: ]", line, re.IGNORECASE):
                errors.append(line.strip()[:300])
            if (match := PERCENT.search(line)) and int(match[1]) // 10 > shown:
                shown = int(match[1]) // 10
                say(f"  compiling: {match[1]}%")
    if process.returncode:
        raise SetupError(
            "\n  ".join([f"`pip {arguments[0]}` failed:", *errors[:4], f"The whole log is {log}"])
        )
