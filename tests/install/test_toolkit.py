"""The installer learns before it compiles whether a CUDA toolkit fits. `make check-nccl-build` compiles."""

import platform
import subprocess
import sys
import venv

import pytest
import torch

from hvdrl.install import toolkit
from hvdrl.install.target import current_target
from tests.support.processes import ROOT

CONDA = f"targets/{platform.machine().replace('aarch64', 'sbsa')}-linux/include"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a toolkit, on a machine that has no other."""
    monkeypatch.setattr(toolkit, "USUAL_FOLDER", tmp_path)
    monkeypatch.setattr(toolkit.shutil, "which", lambda name: None if name == "nvcc" else f"/bin/{name}")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "environment"))
    for name in ("CUDA_HOME", "HOROVOD_CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)

    def make(name, release, headers="include"):
        home = tmp_path / name
        for folder in ("bin", headers):
            (home / folder).mkdir(parents=True)
        (home / headers / "cuda_runtime.h").touch()
        (home / "bin/nvcc").write_text(
            f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'"
        )
        (home / "bin/nvcc").chmod(0o755)
        return home

    return make


def test_the_toolkit_of_torchs_major_version_is_found(install):
    install("cuda", "12.4")
    fitting = install("cuda-13.1", "13.1")
    assert toolkit.choose("13.0") == (fitting, "")


def test_condas_layout(install):
    home = install("environment", "13.0", CONDA)
    assert toolkit.choose("13.0") == (home, "")


@pytest.mark.parametrize(
    ("release", "headers", "cause"),
    [("12.4", "include", "is for CUDA 12.4"), ("13.0", "x", "cuda-cudart-dev")],
)
def test_a_toolkit_that_cannot_build_is_left_out_with_the_reason(
    install, monkeypatch, release, headers, cause
):
    install("cuda", release, headers)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    target = current_target()
    assert (target.cuda, cause in target.why_no_nccl, "CUDA_HOME" in target.why_no_nccl) == (None, True, True)


def test_a_named_toolkit_is_the_only_one(install, monkeypatch):
    install("cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(install("mine", "12.8")))
    home, problem = toolkit.choose("13.0")
    assert (home, "mine is for CUDA 12.8" in problem) == (None, True)


def test_an_environment_without_pip(tmp_path):
    venv.create(tmp_path, symlinks=True)
    source = """
import importlib.util, subprocess
from hvdrl.install import installer
assert not importlib.util.find_spec("pip")
subprocess.run([*installer.command(), "list", "--disable-pip-version-check"], check=True)
subprocess.run([*installer.command(), "--version"], check=True)
"""
    ended = subprocess.run([tmp_path / "bin/python", "-c", source], cwd=ROOT, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout[:4]) == (0, b"pip "), ended
