"""`hvdrl doctor`, on this machine as it is and with things broken."""

import json

import pytest

from tests.support.processes import HVDRL, free_port, write_script


def report(ended):
    found = json.loads(ended.out)
    assert found["healthy"] == (ended.code == 0)
    return {finding["check"]: finding for finding in found["findings"]}


@pytest.mark.thorough
@pytest.mark.slow
def test_a_healthy_machine(launch, folder):
    ended = launch(*HVDRL, "doctor")
    assert (ended.code, ended.left, list(folder.iterdir())) == (0, [], []), ended
    assert "a step over mpi4py gave -1.5 on both" in ended.out
    assert "d3rlpy 2.8" in ended.out


@pytest.mark.slow
def test_each_failure_comes_with_its_fix(launch, folder):
    """A Horovod from the days of another torch, a driver that torch cannot use, and a server that is down."""
    write_script(folder, "", "old/horovod/__init__.py")
    write_script(folder, '{"pytorch": "1.13.0"}', "old/horovod/metadata.json")
    write_script(folder, "Name: d3rlpy\nVersion: 1.1", "old/d3rlpy-1.1.dist-info/METADATA")
    (folder / write_script(folder, "#!/bin/sh\necho 470.1", "old/nvidia-smi")).chmod(0o700)
    env = {
        "PYTHONPATH": "old",
        "PATH": "old:/usr/bin:/bin",
        "CUDA_VISIBLE_DEVICES": "99",
        "HVDRL_BACTH": "split",
    }
    env["MLFLOW_TRACKING_URI"] = f"http://me:hunter22@127.0.0.1:{free_port()}"
    ended = launch(*HVDRL, "doctor", "--json", env=env)
    found = report(ended)
    failed = {check for check, finding in found.items() if finding["status"] == "failed" and finding["fix"]}
    assert (ended.code, failed) == (1, {"options", "Horovod", "GPUs", "tracking", "two ranks"}), ended
    assert "built for torch 1.13.0" in found["Horovod"]["detail"]
    assert found["adapters"]["fix"] == "pip install 'd3rlpy<2.9,>=2.6'"
    assert "hunter22" not in ended.out + ended.err
