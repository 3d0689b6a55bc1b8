"""Resuming destroys nothing: not the best model, not a log, and not another loop's checkpoint."""

import contextlib
import errno
import fcntl
import json
import math
import os
import sys
from pathlib import Path

import d3rlpy
import pandas as pd
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import hvdrl
from hvdrl.resume.folder import Draft
from tests.adapters.d3rlpy.support import QUIET, buffer, create
from tests.resume.support import moved, preempted, saved_steps, signal_last_rank, train

pytestmark = pytest.mark.ranks(2, via=["mpi"], job=False)
SCORES = [1, 5, 2, 3, 4]


def test_a_worse_model_does_not_replace_the_best():
    def fit(stop_at=None):
        algo, best, history, epochs_here = create("SAC"), -math.inf, [], 0
        hvdrl.remember(history=history)
        for epoch, _ in algo.fitter(buffer(), n_steps=10, n_steps_per_epoch=2, **QUIET):
            history.append(score := SCORES[epoch - 1])
            epochs_here += 1
            if score > best:
                best = score
                torch.save(epoch, "best.pt")
            if epoch == stop_at:
                signal_last_rank()
        return best, history, epochs_here

    d3rlpy.seed(0)
    preempted(fit, 3, checkpoint_dir="first", checkpoint_every=2)
    assert hvdrl.distribute(fit, checkpoint_dir=moved())() == (5, SCORES, 2)
    assert torch.load("best.pt") == 2


def test_records_of_other_forms():
    class Agent:
        lowest = None

    def loop(stop_at=None, limit=9):
        global highest
        agent, state, highest, limit = Agent(), {"best": 0}, 0, min(limit, 50)
        for step in hvdrl.resumable(5):
            highest = max(highest, SCORES[step])
            if agent.lowest is None or torch.tensor(SCORES[step]) < agent.lowest:
                agent.lowest = torch.tensor(SCORES[step])
            if SCORES[step] >= state["best"]:
                state["best"] = SCORES[step]
            if step == stop_at:
                signal_last_rank()
        return highest, agent.lowest.item(), state["best"], limit

    preempted(loop, 2, checkpoint_dir="first", checkpoint_every=1)
    assert hvdrl.distribute(loop, checkpoint_dir=moved())(limit=20) == (5, 1, 5, 20)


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
    assert found == {"held": whole, "reopened": whole, "appended": [*"0122345"], "config": ["None"]}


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


def stage(name, stop_at=None):
    w = torch.zeros(1, requires_grad=True)
    optimizer, taken = torch.optim.SGD([w], lr=1), []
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


def by_line(skip, stop_at):
    if not skip:
        stage("a")
    w = torch.zeros(1, requires_grad=True)
    optimizer, taken = torch.optim.SGD([w], lr=1), []
    for step in hvdrl.resumable(4, w=w, optimizer=optimizer):
        w.grad = torch.tensor([1.5 + hvdrl.rank()])
        optimizer.step()
        taken.append(step)
        if step == stop_at:
            signal_last_rank()
    return w.item(), taken


@pytest.mark.parametrize("script", [by_call, by_turn, by_line])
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
    monkeypatch.setattr(Draft, "commit", lambda draft: (commits.append(draft), commit(draft)))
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
    assert (job["key"], job["command"]) == (key, "train.py --password *** --db-pass ***")
