"""Resuming destroys nothing: not the best model, not a log, and not another loop's checkpoint."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

import hvdrl
from hvdrl.resume.folder import Draft
from tests.resume.support import moved, preempted, saved_steps, signal_last_rank, train

pytestmark = pytest.mark.ranks(2, via=["mpi"], job=False)


def test_logs_that_the_script_starts_anew_go_on():
    def loop(fail_at=None):
        Path("reopened").write_text("header\n")
        Path("config").write_text(str(fail_at))
        with (
            open("held", "w") as held,
            open("appended", "a") as appended,
            open(f"own{hvdrl.rank()}", "w") as own,
        ):
            held.write("header\n")

            def write(step):
                assert step != fail_at
                with open("reopened", "a") as reopened:
                    for file in (held, reopened, appended, own):
                        print(step, file=file)

            train(6, write)

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(loop, checkpoint_dir="first", checkpoint_every=2)(3)
    hvdrl.distribute(loop, checkpoint_dir=moved())()
    found = {name: Path(name).read_text().split() for name in ("held", "reopened", "appended", "config")}
    assert Path("own1").read_text().split() == [*"012345"]
    whole = ["header", *"012345"]
    assert found == {"held": whole, "reopened": whole, "appended": [*"012345"], "config": ["None"]}


def kept(folder="second"):
    """The text of each earlier file that the resumed launch has kept."""
    hvdrl.barrier()
    return {path.name: path.read_text() for path in Path(folder).glob("earlier/**/*") if path.is_file()}


def test_no_file_of_an_earlier_launch_is_lost():
    def loop(launch):
        shutil.rmtree("results", ignore_errors=True)
        os.mkdir("results")
        Path("results/best").write_text("untrained")
        Path("secret").write_text(launch)
        Path("secret").chmod(0o600)
        with open("held", "a") as held:
            for step in hvdrl.resumable(6):
                assert (launch, step) != ("one", 5)
                if step == 1:
                    Path("results/best").write_text("trained")
                if step >= 4:  # The first rows of these come after the last checkpoint.
                    is_new = not os.path.exists("late")
                    with open("late", "a") as late:
                        print(*["header"] * is_new, f"{launch}{step}", file=late)
                    print(f"{launch}{step}", file=held)
                    Path("part").write_text(f"{launch}{step}")
                    os.replace("part", "latest")

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(loop, checkpoint_dir="first", checkpoint_every=4)("one")
    hvdrl.distribute(loop, checkpoint_dir=moved())("two")
    assert kept() == {"secret": "one", "late": "header one4\n", "held": "one4\n", "latest": "one4"}
    assert [Path(name).read_text().split() for name in ("results/best", "late", "held", "latest")] == [
        ["trained"],
        ["header", "two4", "two5"],
        ["two4", "two5"],
        ["two5"],
    ]
    assert Path("secret").stat().st_mode & 0o777 == 0o600


def test_two_loops_share_a_log_and_a_finished_job_leaves_it_as_it_is():
    def loops(fail_at):
        for name in "ab":
            for step in hvdrl.resumable(3):
                with open("log", "a") as log:
                    print(f"{name}{step}", file=log)
                assert (name, step) != fail_at()

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(loops, checkpoint_dir="first", checkpoint_every=2)(lambda: ("b", 2))
    whole = {}, ["a0", "a1", "a2", "b0", "b1", "b2"]
    hvdrl.distribute(loops, checkpoint_dir=moved())(lambda: None)
    assert (kept(), Path("log").read_text().split()) == whole
    hvdrl.distribute(loops, checkpoint_dir=moved("second", "third"))(lambda: None)
    assert (kept("third"), Path("log").read_text().split()) == whole


@pytest.mark.thorough
def test_a_large_log_that_the_script_wipes_comes_back():
    def loop(stop_at=None):
        with open("large", "w") as log:
            for step in hvdrl.resumable(3):
                log.write(f"{step}" * (34 << 20))
                if step == stop_at:
                    signal_last_rank()

    preempted(loop, 1, checkpoint_dir="first", checkpoint_every=1)
    hvdrl.distribute(loop, checkpoint_dir=moved())()
    assert Path("large").read_text()[:: 17 << 20] == "001122"


def events(folder, tag="step"):
    """The steps of each TensorBoard run's points."""
    runs = {}
    for path in sorted(Path(folder).rglob("*tfevents*")):
        loaded = LegacyEventFileLoader(str(path)).Load()
        runs.setdefault(path.parent.name, []).extend(
            event.step for event in loaded for value in event.summary.value if value.tag == tag
        )
    return {name: sorted(steps) for name, steps in runs.items()}


def test_a_writer_that_is_named_from_the_clock_goes_on_in_one_run():
    def loop(clock, fail_at=None):
        writer = SummaryWriter(f"runs/{clock}")
        try:
            for step in hvdrl.resumable(6):
                writer.add_scalar("step", step, step)
                assert step != fail_at
        finally:
            writer.close()

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(loop, checkpoint_dir="first", checkpoint_every=2)("noon", 3)
    hvdrl.distribute(loop, checkpoint_dir=moved())("night")
    hvdrl.barrier()
    assert events("runs") == {"noon": list(range(6))}


def test_a_log_that_is_older_than_the_job_goes_on():
    def write(step):
        print(step, file=log)
        if step == stop_at:
            signal_last_rank()

    with open("log", "w") as log:
        stop_at = 2
        preempted(train, 5, write, checkpoint_dir="first", checkpoint_every=1)
    with open("log", "w") as log:
        stop_at = None
        hvdrl.distribute(train, checkpoint_dir=moved())(5, write)
    hvdrl.barrier()
    assert Path("log").read_text().split() == [*"01234"]


class Keeper(BaseCallback):
    top = 0

    def __init__(self, fail_at):
        super().__init__()
        self.fail_at = fail_at

    def _on_step(self):
        assert self.num_timesteps != self.fail_at
        if (score := 100 - self.num_timesteps) > self.top:
            self.top = score
        return True


@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_stable_baselines3_has_every_episode_once(kind):
    def learn(fail_at=None):
        started = {"start_method": "fork"} if kind is SubprocVecEnv else {}
        short = {"max_episode_steps": 4}
        env = make_vec_env("Pendulum-v1", 1, 0, 0, "logs", None, short, kind, started)
        model = sb3.PPO(
            "MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": [8]}
        )
        model.set_logger(sb3.common.logger.configure("logs", ["csv"]))
        try:
            model.learn(40, keeper := Keeper(fail_at))
        finally:
            env.close()
        return keeper.top, model._num_timesteps_at_start

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(learn, checkpoint_dir="first", checkpoint_every=16)(30)
    before = pd.read_csv("logs/0.monitor.csv", skiprows=1)
    assert hvdrl.distribute(learn, checkpoint_dir=moved())() == (99, 16)
    after = pd.read_csv("logs/0.monitor.csv", skiprows=1)
    assert (len(before), len(after), len(load_results("logs"))) == (7, 10, 20)
    assert (after[:4].equals(before[:4]), after["t"].is_monotonic_increasing) == (True, True)
    assert list(pd.read_csv("logs/progress.csv")["time/total_timesteps"]) == [8, 16, 24, 32, 40]


@pytest.mark.thorough
def test_stable_baselines3_has_one_tensorboard_run():
    def learn(fail_at=None):
        small = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
        model = sb3.PPO("MlpPolicy", "Pendulum-v1", tensorboard_log="runs", **small)
        try:
            model.learn(40, Keeper(fail_at))
        finally:
            model.logger.close()

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(learn, checkpoint_dir="first", checkpoint_every=16)(30)
    hvdrl.distribute(learn, checkpoint_dir=moved())()
    hvdrl.barrier()
    assert (os.listdir("runs"), events("runs", "time/fps")) == (["PPO_1"], {"PPO_1": [8, 16, 24, 32, 40]})


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_logs_each_step_once_in_one_folder():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self, fail_at):
            super().__init__()
            self.net, self.fail_at = torch.nn.Linear(3, 1), fail_at

        def training_step(self, batch):
            assert self.global_step != self.fail_at
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(fail_at=None):
        logs = [
            pl.loggers.CSVLogger("tables", flush_logs_every_n_steps=3),
            pl.loggers.TensorBoardLogger("runs"),
        ]
        trainer = pl.Trainer(max_epochs=3, logger=logs, log_every_n_steps=1, enable_progress_bar=False)
        trainer.fit(Module(fail_at), torch.utils.data.DataLoader(torch.randn(16, 3), 2))

    with pytest.raises((AssertionError, hvdrl.RankFailedError)):
        hvdrl.distribute(fit, checkpoint_dir="first", checkpoint_every=4)(7)
    hvdrl.distribute(fit, checkpoint_dir=moved())()
    hvdrl.barrier()
    (table,) = Path("tables").rglob("metrics.csv")
    assert (list(pd.read_csv(table)["step"]), events("runs", "loss")) == (
        [*range(12)],
        {"version_0": [*range(12)]},
    )


def stage(name, stop_at=None):
    w = torch.zeros(1, requires_grad=True)
    optimizer, taken = torch.optim.SGD([w], lr=1), []
    hvdrl.forget(taken)
    for step in hvdrl.resumable(4, w=w, optimizer=optimizer):
        w.grad = torch.tensor([len(name) + hvdrl.rank() - 0.5])
        optimizer.step()
        taken.append(step)
        if step == stop_at:
            signal_last_rank()
    return w.item(), taken


def by_call(skip, stop_at):
    if not skip:
        stage("a")
    return stage("bb", stop_at)


def by_turn(skip, stop_at):
    for name in ["a", "bb"][skip:]:
        result = stage(name, stop_at if name == "bb" else None)
    return result


def by_counted_turn(skip, stop_at):
    for _, name in enumerate(["a", "bb"][skip:]):
        result = stage(name, stop_at if name == "bb" else None)
    return result


def by_line(skip, stop_at):
    if not skip:
        stage("a")
    w = torch.zeros(1, requires_grad=True)
    optimizer, taken = torch.optim.SGD([w], lr=1), []
    hvdrl.forget(taken)
    for step in hvdrl.resumable(4, w=w, optimizer=optimizer):
        w.grad = torch.tensor([1.5 + hvdrl.rank()])
        optimizer.step()
        taken.append(step)
        if step == stop_at:
            signal_last_rank()
    return w.item(), taken


@pytest.mark.parametrize("script", [by_call, by_turn, by_counted_turn, by_line])
@pytest.mark.parametrize("second_is_saved", [True, False])
def test_a_loop_that_is_skipped_gives_its_checkpoint_to_no_other(script, second_is_saved):
    def launch(skip):
        if skip and not second_is_saved and hvdrl.is_main():
            for path in Path("first").glob("loop2*"):
                path.rename(path.name)
        with contextlib.suppress(hvdrl.Preempted):
            job = hvdrl.distribute(script, checkpoint_dir=moved() if skip else "first", checkpoint_every=1)
            return job(skip, None if skip else 1)

    assert list(map(launch, [False, True])) == [None, (-8, [2, 3] if second_is_saved else [0, 1, 2, 3])]
    assert Path("second/loop1-step000000004").exists()


def test_one_rank_writes_where_locks_do_not_work(monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    commits, commit = [], Draft.commit
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    monkeypatch.setattr(Draft, "commit", lambda draft, *a: (commits.append(draft), commit(draft, *a)))
    with (
        pytest.warns(hvdrl.HvdrlWarning, match="cannot be locked") if hvdrl.is_main() else torch.enable_grad()
    ):
        hvdrl.distribute(train, checkpoint_dir="first", checkpoint_every=6)()
    assert (hvdrl.gather(len(commits)), saved_steps("first")) == ([2, 0], [6, 12])
    assert not list(Path("first").glob(".*"))


def test_a_command_as_the_first_release_masked_it_still_resumes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "ab&cd efgh", "--db-pass", "hunter22"])
    released = "train.py --password *** --db-pass hunter22"
    with monkeypatch.context() as old:
        for module in ("loop", "storage"):
            old.setattr(f"hvdrl.resume.{module}.command", lambda: released)
        hvdrl.distribute(train, checkpoint_dir="first")(6)
    key = json.loads(Path("first/job.json").read_text())["key"]
    assert hvdrl.distribute(train, checkpoint_dir=moved())(6)[0] == []
    job = json.loads(Path("second/job.json").read_text())
    assert (job["key"], job["command"].partition(" #")[0]) == (key, "train.py --password *** --db-pass ***")
