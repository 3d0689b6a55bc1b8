"""The checks, in the order in which they build on each other."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any, Literal, NamedTuple

from packaging.requirements import Requirement

from hvdrl.base.credentials import without_credentials
from hvdrl.base.versions import fits, installed
from hvdrl.host.children import python_command
from hvdrl.install import target
from hvdrl.options import PREFIX, Options
from hvdrl.report import tracking_store

_PROBES = "hvdrl.doctor.probes"
_SECONDS = 120
_LEAST_SHARED_MEMORY = 256e6
_EXPECTED = [-1.5, -1.5]  # Rank 0's weight of 0, less the mean of the gradients 1 and 2.
_REBUILD = "hvdrl install-horovod --force"


class Finding(NamedTuple):
    """One line of the report, with its fix if there is a problem."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class _NoAnswerError(Exception):
    pass


def findings() -> Iterator[Finding]:
    """Run each check in turn."""
    for found in _all():
        yield found._replace(detail=without_credentials(found.detail), fix=without_credentials(found.fix))


def _all() -> Iterator[Finding]:
    yield _versions()
    yield _options()
    horovod, backends = _horovod()
    yield horovod
    yield (mpi := _mpi(backends))
    yield _gpus(backends)
    yield _shared_memory()
    yield from _adapters()
    yield _tracking()
    if "failed" in (horovod.status, mpi.status):
        yield Finding("two ranks", "failed", "not tried", "Mend Horovod and MPI first.")
    else:
        yield _two_ranks()


def _ask(
    probe: str, launcher: tuple[str, ...] = (), variables: Mapping[str, str] = {}, folder: str | None = None
) -> Any:
    command = [*(launcher or python_command(_PROBES)), probe]
    env = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)} | dict(variables)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True, errors="replace"
    ) as process:
        try:
            out, err = process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise _NoAnswerError(f"no answer in {_SECONDS} s") from None
    if process.returncode == 0:
        with suppress(ValueError, IndexError):
            return json.loads(out.splitlines()[-1])
    errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", err, re.MULTILINE)
    raise _NoAnswerError(
        errors[-1][:500] if errors else f"exit code {process.returncode}: {err.strip()[-500:]}"
    )


def _versions() -> Finding:
    needed = [found for found in map(Requirement, metadata.requires("hvdrl") or []) if not found.marker]
    packages = [
        f"{name} {installed(name) or 'missing'}" for name in ("hvdrl", "torch", "numpy", "mlflow", "mpi4py")
    ]
    detail = ", ".join([f"Python {platform.python_version()}", *packages, f"on {platform.platform()}"])
    if unmet := [f"'{requirement}'" for requirement in needed if not fits(requirement)]:
        return Finding("versions", "failed", detail, f"pip install {' '.join(unmet)}")
    return Finding("versions", "ok", detail)


def _options() -> Finding:
    try:
        options = Options.from_environment()
    except ValueError as error:
        return Finding("options", "failed", str(error), "Correct or unset that variable.")
    changed = [f"{name}={value}" for name, value in vars(options).items() if value != getattr(Options, name)]
    return Finding("options", "ok", ", ".join(changed) or "the defaults")


def _horovod() -> tuple[Finding, list[str]]:
    try:
        backends = _ask("horovod")
    except _NoAnswerError as error:
        return Finding(
            "Horovod", "failed", str(error), _REBUILD if installed("horovod") else "hvdrl install-horovod"
        ), []
    detail = f"{installed('horovod')} for torch {target.built_for_torch()}, with {', '.join(backends)}"
    return Finding("Horovod", "ok", detail), backends


def _mpi(backends: list[str]) -> Finding:
    launcher = target.mpi_version()
    if launcher is None or (backends and "MPI" not in backends):
        cause = "Horovod was built without it" if launcher else "no mpirun runs"
        install = f"{target.SYSTEM_PACKAGES} (or {target.CONDA_PACKAGES}), then " * (launcher is None)
        return Finding(
            "MPI",
            "warning",
            f"{cause}, so ranks talk through Gloo, which is slower on CPUs",
            f"{install}hvdrl install-horovod",
        )
    fix = "Put the bin folder of one MPI first on the PATH, then run hvdrl install-horovod."
    try:
        library = _ask("mpi4py")
    except _NoAnswerError as error:
        return Finding("MPI", "failed", f"mpi4py does not load: {error}", fix)
    if "Open MPI" in launcher and launcher.split()[-1] not in library:
        return Finding("MPI", "failed", f"{launcher}, but mpi4py loads {library}", fix)
    return Finding("MPI", "ok", f"{launcher}; mpi4py loads {library}")


def _gpus(backends: list[str]) -> Finding:
    driver = ""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout.partition("\n")[0]
    try:
        seen = _ask("torch")
    except _NoAnswerError as error:
        return Finding("GPUs", "failed", f"torch does not load: {error}", "Install torch again.")
    if not seen["gpus"]:
        if driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            build = f"for CUDA {seen['cuda']}" if seen["cuda"] else "for CPUs"
            fix = "Install a torch for the CUDA version that nvidia-smi shows, or set CUDA_VISIBLE_DEVICES to nothing."
            return Finding("GPUs", "failed", f"driver {driver}, but this torch, {build}, sees no GPU", fix)
        return Finding("GPUs", "ok", "none, so ranks train on CPUs")
    detail = f"{len(seen['gpus'])} x {seen['gpus'][0]}, driver {driver or 'unknown'}, CUDA {seen['cuda']}"
    if backends and "NCCL" not in backends:
        detail += "; Horovod has no NCCL, so jobs use torch's"
    return Finding("GPUs", "ok", detail)


def _shared_memory() -> Finding:
    fix = "MPI, NCCL and loaders' workers need /dev/shm. Start a container with --shm-size=8g or --ipc=host."
    if not os.access("/dev/shm", os.W_OK):
        return Finding("shared memory", "failed", "/dev/shm cannot be written", fix)
    free = shutil.disk_usage("/dev/shm").free
    detail = f"{free / 1e6:,.0f} MB free"
    return (
        Finding("shared memory", "ok", detail)
        if free > _LEAST_SHARED_MEMORY
        else Finding("shared memory", "warning", detail, fix)
    )


def _adapters() -> Iterator[Finding]:
    try:
        supported = [Requirement(text) for text in _ask("adapters") if text]
    except _NoAnswerError as error:
        yield Finding("adapters", "failed", f"one does not load: {error}", "Install its package again.")
        return
    fitting = [f"{found.name} {installed(found.name)}" for found in supported if fits(found)]
    yield Finding("adapters", "ok", ", ".join(fitting) or "none of their libraries is installed")
    for found in supported:
        if (version := installed(found.name)) and not fits(found):
            detail = f"{found.name} {version} is untested, so a job warns, and tries its adapter"
            yield Finding("adapters", "warning", detail, f"pip install '{found}'")


def _tracking() -> Finding:
    uri = tracking_store.default_uri()
    path = tracking_store.sqlite_file(uri)
    try:
        if path:
            nearest = next(found for found in [path, *path.parents] if found.exists())
            if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
                raise _NoAnswerError(f"{nearest} cannot be written")
        if path and not path.exists():
            return Finding("tracking", "ok", f"the first job creates {path}")
        _ask("store", variables={"MLFLOW_TRACKING_URI": uri})
    except _NoAnswerError as error:
        fix = "Start the server or mend the store, or point MLFLOW_TRACKING_URI at another."
        return Finding("tracking", "failed", f"{path or uri}: {error}", fix)
    return Finding("tracking", "ok", str(path or uri))


def _two_ranks() -> Finding:
    flags = f"run -np 2 --no-tracking --share-gpus --timeout 60 --grace 0 -m {_PROBES}".split()
    fix = f"Try `hvdrl run --gloo`, which needs no MPI. If that fails too, run {_REBUILD}."
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = _ask("step", (*python_command("hvdrl.cli"), *flags), folder=folder)
    except _NoAnswerError as error:
        return Finding("two ranks", "failed", str(error), fix)
    if found["weights"] != _EXPECTED:
        return Finding("two ranks", "failed", f"a step gave {found['weights']}, not {_EXPECTED}", fix)
    return Finding(
        "two ranks", "ok", f"a step over {found['transport']} gave {_EXPECTED[0]} on both, as it must"
    )
