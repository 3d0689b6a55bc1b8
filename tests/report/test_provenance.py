"""A run says how to repeat it, and holds no credential."""

import subprocess

import pytest
import torch

from hvdrl.base.fingerprint import fingerprint
from tests.support import tracking
from tests.support.processes import hvdrl_run, write_script

SCRIPT = """
import os, random, numpy as np, torch, hvdrl
random.seed(1), np.random.seed(2), torch.manual_seed(3)
loader = torch.utils.data.DataLoader(torch.arange(8.0))
w = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([w])
ballast = torch.ones(50_000_000 * hvdrl.rank())
for batch in loader:
    (w * batch).sum().backward()
    optimizer.step()
hvdrl.assert_in_sync()
hvdrl.log({"note": "sent with " + os.environ["HF_TOKEN"]})
raise ValueError("refused: " + os.environ["HF_" + "TOKEN"])
"""


@pytest.mark.slow
def test_a_failed_run(launch, folder):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()

    script = write_script(folder, SCRIPT)
    git("init", "-q"), git("add", script), git("commit", "-qm", "Train")
    command = [*hvdrl_run(2), script, "--api-key", "first-secret"]
    ended = launch(*command, tracking=True, env={"HF_TOKEN": "second-secret"}, settle=30)
    (run,) = tracking.runs(folder)
    params, tags, metrics = run.data.params, run.data.tags, run.data.metrics
    assert (tags["mlflow.source.git.commit"], tags["mlflow.source.git.dirty"]) == (
        git("rev-parse", "HEAD"),
        "false",
    )
    assert [params[f"seed.{name}"] for name in ("python", "numpy", "torch")] == ["1", "2", "3"]
    assert params["data.fingerprint"] == f"{fingerprint(torch.arange(8.0)):08x}"
    assert (params["version.torch"], params["hvdrl.command"]) == (torch.__version__, "train.py --api-key ***")
    assert "\npytest==" in tracking.artifact(run, "packages.txt").read_text()
    assert metrics["system/rank1/memory_mb"] - metrics["system/rank0/memory_mb"] > 150
    failure = tracking.artifact(run, "failure.txt").read_text()
    assert "ValueError: refused: ***" in failure
    assert "-secret" not in f"{params}{tags}{failure}{ended.out}{ended.err}"
