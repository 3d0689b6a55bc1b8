"""A job is one MLflow run, with a truthful status."""

import json
import math
import re
import sys

import mlflow
import pytest

from tests.support import tracking
from tests.support.processes import Launch, horovodrun, hvdrl_run, slow, write_script

STEP = """
import os, sys, torch, hvdrl
w = torch.zeros(1, requires_grad=True)
def step():
    (w * (1 + hvdrl.rank())).sum().backward()
    optimizer.step()
optimizer = torch.optim.SGD([w], lr=1)
"""


@pytest.mark.thorough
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("jobs", [pytest.param(3, marks=pytest.mark.thorough), slow(16)])
def test_jobs_that_start_together_in_a_fresh_folder(folder, jobs):
    script = write_script(folder, "import sys, hvdrl\nhvdrl.log({'job': int(sys.argv[1])})")
    env = {"HVDRL_EXPERIMENT": "new"}
    launches = [Launch([sys.executable, script, job], folder, env) for job in range(jobs)]
    assert [launch.wait(400, settle=200).code for launch in launches] == [0] * jobs
    found = sorted((run.data.metrics["job"], run.info.status) for run in tracking.runs(folder))
    assert found == [(job, "FINISHED") for job in range(jobs)]
    assert sorted(path.name for path in folder.iterdir()) == ["mlflow.db", "mlruns", "train.py"]


@pytest.mark.thorough
@pytest.mark.slow
def test_every_rank_reads_the_real_store_and_only_rank_0_writes(launch, folder):
    store = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    earlier = store.create_run(store.create_experiment("agent", str(folder / "artifacts"))).info.run_id
    store.log_metric(earlier, "steps", 10)
    store.log_text(earlier, "weights", "model/state.txt")
    script = """
import mlflow
from torch.utils.tensorboard import SummaryWriter
mlflow.set_experiment("agent")
(earlier,) = mlflow.search_runs(filter_string="metrics.steps > 0", output_format="list")
state = mlflow.artifacts.load_text(f"runs:/{earlier.info.run_id}/model/state.txt")
print(hvdrl.gather((earlier.data.metrics["steps"], state)))
mlflow.MlflowClient().log_metric(earlier.info.run_id, "seen", hvdrl.rank())
mlflow.MlflowClient().log_text(earlier.info.run_id, "", f"by{hvdrl.rank()}.txt")
mlflow.set_experiment("new")
writer = SummaryWriter("board")
with mlflow.start_run() as run:
    for n in range(3):
        step()
        writer.add_scalar("both", n, 10 * n)
        writer.add_scalar("board", n, n)
        mlflow.log_metric("both", n, n)
    mlflow.log_text(str(hvdrl.rank()), "own.txt")
    assert mlflow.artifacts.load_text(f"runs:/{run.info.run_id}/own.txt") == str(hvdrl.rank())
"""
    ended = launch(*hvdrl_run(2), write_script(folder, STEP + script), tracking=True)
    assert (ended.code, ended.out) == (0, f"{[(10.0, 'weights')] * 2}\n"), ended
    first, second = tracking.runs(folder)
    assert (tracking.curve(folder, first, "seen"), len(list(folder.rglob("by?.txt")))) == ([(0, 0)], 1)
    assert [tracking.curve(folder, second, key) for key in ("both", "board")] == [
        [(0, 0), (1, 1), (2, 2)]
    ] * 2
    assert tracking.artifact(second, "own.txt").read_text() == "0"


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["True", "L.pytorch.loggers.CSVLogger('logs')"])
def test_autologging_gives_each_point_once(launch, folder, logger):
    script = f"""
        import lightning as L, mlflow, torch

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(2, 1)
            def training_step(self, batch, index):
                return self.net(batch).square().mean()
            def validation_step(self, batch, index):
                self.log("val_loss", self.training_step(batch, index), sync_dist=True)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        mlflow.pytorch.autolog(log_models=False)
        loaders = [torch.utils.data.DataLoader(torch.randn(16, 2), 2) for _ in range(2)]
        L.Trainer(max_epochs=3, logger={logger}).fit(Model(), *loaders)
    """
    ended = launch(*hvdrl_run(2), write_script(folder, script), tracking=True)
    assert ended.code == 0, ended
    (run,) = tracking.runs(folder)
    assert [step for step, _ in tracking.curve(folder, run, "val_loss")] == [0, 1, 2]


@pytest.mark.thorough
@pytest.mark.slow
def test_an_artifact_store_that_cannot_be_written_holds_up_no_metric(launch, folder):
    (blocked := folder / "artifacts").touch()
    mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").create_experiment("mine", str(blocked))
    script = write_script(folder, STEP + "step()\nhvdrl.log_artifact('train.py')\nhvdrl.log({'kept': 4})")
    ended = launch(*hvdrl_run(1), "--experiment", "mine", script, tracking=True)
    (run,) = tracking.runs(folder)
    assert (ended.code, run.info.status, run.data.metrics["kept"]) == (0, "FINISHED", 4), ended
    assert re.search(r"artifacts cannot be stored.*kept in \S+: packages.txt, train.py", ended.err), ended
    blocked.unlink()
    spool = ended.err.partition("-m hvdrl.report.writer ")[2].split()[0]
    assert launch(sys.executable, "-m", "hvdrl.report.writer", spool).code == 0
    assert tracking.artifact(run, "train.py").read_text() == (folder / "train.py").read_text()


@pytest.mark.thorough
def test_a_checkpoint_folder_that_vanishes(launch, folder):
    script = """
import shutil
for n in hvdrl.resumable(9, w=w, optimizer=optimizer):
    step()
    hvdrl.log({"n": n}, n)
    if n == 2:
        shutil.rmtree("saved")
"""
    flags = ["--checkpoint-dir", "saved", "--checkpoint-every", "2"]
    ended = launch(*hvdrl_run(1), *flags, write_script(folder, STEP + script), tracking=True, settle=30)
    assert (ended.code, "The folder is not there" in ended.err, "are whole" in ended.err) == (
        1,
        True,
        False,
    ), ended
    (run,) = tracking.runs(folder)
    assert (run.info.status, tracking.curve(folder, run, "n")) == ("FAILED", [(n, n) for n in range(4)])
    assert "The folder is not there" in tracking.artifact(run, "failure.txt").read_text()


@pytest.mark.thorough
def test_what_the_first_release_left_unsent_is_sent(folder):
    uri, spool = f"sqlite:///{folder}/mlflow.db", folder / "spool"
    store = mlflow.MlflowClient(uri)
    run_id = store.create_run(store.create_experiment("old", str(folder / "artifacts"))).info.run_id
    opening = {"uri": uri, "run_id": None, "experiment_id": None, "experiment_name": "old", "key": "ab" * 16}
    records = [
        {"kind": "open", **opening, "name": "old", "tags": {}, "time": 1},
        {"kind": "metric", "key": "kept", "value": 4, "step": 0, "time": 2},
        {"kind": "artifact", "path": "tmp/model.d3"},
        {"kind": "end", "status": "KILLED", "reason": "", "time": 3},
    ]
    write_script(spool, "weights", "tmp/model.d3")
    (spool / "records.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    progress = {"uri": uri, "run_id": run_id, "ours": True, "offset": len(json.dumps(records[0])) + 1}
    progress |= {"replay_until": 0, "ended": False, "resumed": False, "last_steps": {}}
    (spool / "progress.json").write_text(json.dumps(progress))
    assert Launch([sys.executable, "-m", "hvdrl.report.writer", spool], folder).wait().code == 0
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.metrics, spool.exists()) == ("KILLED", {"kept": 4}, False)
    assert tracking.artifact(run, "model.d3").read_text() == "weights"
