"""A job is one MLflow run, with a truthful status."""

import math
import sys

import pytest

from tests.support import tracking
from tests.support.processes import horovodrun, hvdrl_run, write_script

STEP = """
import os, sys, torch, hvdrl
w = torch.zeros(1, requires_grad=True)
def step():
    (w * (1 + hvdrl.rank())).sum().backward()
    optimizer.step()
optimizer = torch.optim.SGD([w], lr=1)
"""


def test_a_plain_script_with_tensorboard_wandb_and_odd_names(launch, folder):
    script = """
import time, wandb
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter(f"runs/{time.time()}")
run = wandb.init(project="test")
for n in range(3):
    step()
    writer.add_scalar("charts/weight", w.item(), 10 * n)
    run.log({"weight": w.item()})
writer.close()
run.finish()
hvdrl.log({"mean return [eval]": 1, "報酬": 2, "nan": float("nan"), "tensor": torch.tensor(3.0), "won": True}, 5)
hvdrl.log({"notes": "x" * 10_000})
step()
print("weight", w.item())
"""
    ended = launch(*hvdrl_run(2), write_script(folder, STEP + script), tracking=True)
    assert (ended.code, ended.out, ended.left) == (0, "weight -15.0\n", []), ended
    (run,) = tracking.runs(folder)
    metrics, params = run.data.metrics, run.data.params
    assert run.info.status == "FINISHED"
    assert tracking.curve(folder, run, "charts/weight") == [(0, -1.5), (10, -4.5), (20, -9.0)]
    assert [metrics[key] for key in ("mean return _eval_", "報酬", "tensor", "won")] == [1, 2, 3, 1]
    assert math.isnan(metrics["nan"])
    assert (params["hvdrl.size"], params["hvdrl.transport"], len(params["notes"])) == ("2", "mpi4py", 6000)
    assert tracking.artifact(run, "params/notes.txt").read_text() == "x" * 10_000
    assert len(list(folder.glob("runs/*"))) == len(list(folder.glob("runs/*/events*"))) == 1
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1


@pytest.mark.thorough
def test_a_scripts_own_run_is_the_jobs_run(launch, folder):
    script = """
import mlflow
step()
hvdrl.log({"early": 1})
mlflow.set_experiment("mine")
with mlflow.start_run(run_name="by the script") as run:
    mlflow.log_param("rank", hvdrl.rank())
    mlflow.log_metric("own", 2)
    hvdrl.log({"late": 3})
    assert mlflow.get_run(run.info.run_id).data.metrics["own"] == 2
"""
    store = folder / "elsewhere"
    store.mkdir()
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{store}/mlflow.db"}
    ended = launch(*hvdrl_run(2), write_script(folder, STEP + script), tracking=True, env=env)
    assert ended.code == 0, ended
    (run,) = tracking.runs(store)
    assert (run.info.run_name, run.info.status, run.data.params["rank"]) == ("by the script", "FINISHED", "0")
    assert [run.data.metrics[key] for key in ("early", "own", "late")] == [1, 2, 3]
    assert not (folder / "mlflow.db").exists()


@pytest.mark.thorough
def test_a_run_whose_ranks_were_killed(launch, folder):
    script = "step()\nhvdrl.log({'reached': 1})\nhvdrl.barrier()\nos.kill(os.getpid(), 9)"
    prefix, _ = horovodrun(2)
    ended = launch(
        *prefix, "-m", "hvdrl", "run", write_script(folder, STEP + script), tracking=True, settle=40
    )
    assert (ended.code != 0, ended.left) == (True, []), ended
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.metrics["reached"]) == ("KILLED", 1)


@pytest.mark.slow
def test_a_store_that_cannot_be_written_loses_nothing(launch, folder):
    blocked = folder / "store"
    blocked.touch()
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{blocked}/mlflow.db"}
    script = write_script(folder, STEP + "step()\nhvdrl.log({'kept': 4})")
    ended = launch(*hvdrl_run(1), script, tracking=True, env=env)
    assert ended.code == 0, ended
    spool = ended.err.partition("-m hvdrl.report.writer ")[2].split()[0]
    blocked.unlink()
    assert launch(sys.executable, "-m", "hvdrl.report.writer", spool).code == 0
    (run,) = tracking.runs(blocked)
    assert (run.info.status, run.data.metrics["kept"]) == ("FINISHED", 4)
