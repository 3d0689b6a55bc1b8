"""Secrets are planted wherever a user can put one, and turn up nowhere but in the script."""

import base64
import json
import os
import re
import shutil
import time
from contextlib import suppress

import psutil
import pytest

import hvdrl
from tests.support import tracking
from tests.support.processes import HVDRL, ROOT, Launch, free_port, hvdrl_run, write_script

SCRIPT = """
import argparse, os, pathlib, time, torch, hvdrl
parser = argparse.ArgumentParser()
for name in ("--api-key", "--dataset-key", "--header", "--data", "--seed"):
    parser.add_argument(name)
args = parser.parse_args()
assert os.environ["SERVICE_TOKEN"][::-1] == "elbairav-deTnalP"
hvdrl.log_params(args)
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
if os.environ.get("GATE"):
    pathlib.Path(os.environ["GATE"]).touch()
    while os.path.exists(os.environ["GATE"]):
        time.sleep(0.1)
hvdrl.log({"return": len(args.api_key)}, 1)
os.system("echo trial > notes.txt")
"""
ARGUMENTS = [
    "--header",
    "Authorization: Bearer PlanTed-bearer",
    "--data",
    "https://a/b?sig=PlanTed-sig;Pwd=PlanTed-pwd",
]
VARIABLES = {"SERVICE_TOKEN": "PlanTed-variable"}


def watched(job):
    """The command lines of all that it starts. Its own, which the user has typed, is left out."""
    lines, own, deadline = set(), " ".join(job.process.args[1:]), time.monotonic() + 200
    while job.process.poll() is None and time.monotonic() < deadline:
        for process in job.alive():
            with suppress(psutil.Error):
                lines.add(" ".join(process.cmdline()))
        time.sleep(0.3)
    return [line for line in lines if not line.endswith(own)]


def leaks(folder, *texts):
    found = {text[:200]: text.encode() for text in texts}
    found |= {
        str(path): os.fsencode(path) + (path.read_bytes() if path.is_file() else b"")
        for path in folder.rglob("*")
    }
    for where, data in found.items():
        for word in re.findall(rb"[A-Z2-7]{40,}=*", data):
            with suppress(ValueError):
                data += base64.b32decode(word)
        yield from ((where, secret) for secret in re.findall(rb"(?i)planted-\w+", data))


@pytest.mark.thorough
def test_a_sweep_under_gloo(folder):
    (folder / "notes.txt").write_text("mine")
    grid = ["--grid", "api_key=PlanTed-a,PlanTed-bb", "--grid", "dataset_key=halfcheetah-medium-v2"]
    command = [*HVDRL, "sweep", "-np", "2", "--gloo", *grid, write_script(folder, SCRIPT), *ARGUMENTS]
    job = Launch(command, folder, VARIABLES)
    lines, ended = watched(job), job.wait()
    assert (ended.code, any("HOROVOD_RANK=1" in line for line in lines)) == (0, True), ended
    assert list(leaks(folder, ended.out, ended.err, *lines)) == []
    rows = [line.split() for line in ended.out.splitlines()[1:]]
    assert sorted((row[1], float(row[3])) for row in rows) == [
        ("halfcheetah-medium-v2", size) for size in (9, 10)
    ]
    assert [path.read_text() for path in sorted(folder.rglob("notes.txt"))] == ["mine", "trial\n", "trial\n"]


@pytest.mark.slow
def test_gloo_on_another_host(folder):
    """The stand-in for ssh runs the command here, with none of the caller's variables."""
    ssh = '#!/bin/sh\nfor last; do :; done\nexec env -i sh -c "$last"'
    (folder.parent / write_script(folder.parent, ssh, "bin/ssh")).chmod(0o700)
    env = VARIABLES | {"PATH": f"{folder.parent}/bin:{os.environ['PATH']}", "ODD": "it's\n$(a) ü"}
    script = write_script(folder, SCRIPT + "print(hvdrl.gather(os.environ['ODD']))")
    hosts = ["-H", "localhost:1,127.0.0.2:1", "--network-interface", "lo", "--no-tracking"]
    job = Launch([*hvdrl_run(2, "gloo"), *hosts, script, "--api-key", "PlanTed-a"], folder, env)
    lines, ended = watched(job), job.wait()
    assert (ended.code, ended.out) == (0, f"{[env['ODD']] * 2}\n"), ended
    assert (any("| ssh" in line for line in lines), list(leaks(folder, ended.err, *lines))) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--checkpoints", "--no-checkpoints"])
def test_a_trial_that_ends_while_a_server_with_a_password_is_down(launch, folder, flag, monkeypatch):
    port, gate = free_port(), folder.parent / "gate"
    env = VARIABLES | {"MLFLOW_TRACKING_URI": f"http://me:PlanTed-password@127.0.0.1:{port}"}
    command = [*HVDRL, "sweep", flag, "--seeds", "1", write_script(folder, SCRIPT), "--api-key", "PlanTed-a"]
    with tracking.server(folder, port):
        job = Launch(command, folder, env | {"GATE": str(gate)})
        job.wait_for(gate)
    gate.unlink()
    ended = job.wait()
    assert (ended.code, ended.out, "Then run: hvdrl report" in ended.err) == (1, "", True), ended
    assert (len(list(folder.rglob("records.jsonl"))), list(leaks(folder, ended.err))) == (1, [])
    with tracking.server(folder, port):
        ended = launch(*command, tracking=True, env=env)
        assert (ended.code, ended.out.splitlines()[1].split()[:2]) == (0, ["1", "9.000"]), ended
        assert list(leaks(folder, ended.out, ended.err)) == []
        monkeypatch.setenv("MLFLOW_TRACKING_URI", env["MLFLOW_TRACKING_URI"])
        (sweep,) = (folder / "sweeps").iterdir()
        write_script(sweep, "", "seed=7/output.log")
        assert (
            hvdrl.compare(sweep).notes[0].endswith("no run of these trials (see their output.log): seed=7.")
        )


def test_a_sweep_of_the_last_release_is_found_and_another_dataset_is_another(launch, folder):
    """That release masked the dataset in its record, and had the grid's secret in the trial's folder name."""
    shutil.copy((stored := ROOT / "tests/fixtures/sweep1") / "train.py", folder)
    sweep = shutil.copytree(stored / "train-fef2bb", folder / "sweeps/train-fef2bb")
    grid = ["--seeds", "1", "--grid", "api_key=planted-a", "train.py", "--dataset-key"]
    ended = launch(*HVDRL, "sweep", *grid, "halfcheetah-medium-v2")
    assert (ended.code, "1 have finished" in ended.err, "| assumed" in ended.err) == (0, True, True), ended
    assert [path.read_text() for path in sweep.glob("*/files/*")] == ["halfcheetah-medium-v2"]
    assert "halfcheetah" in json.loads((sweep / "sweep.json").read_text())["command"]
    assert list(leaks(folder, ended.err)) == []
    assert launch(*HVDRL, "sweep", "--dry-run", *grid, "walker2d-medium-v2").out.startswith("to do")
