"""Whole sweeps."""

import json
import signal
import time

import pytest

from tests.support import tracking
from tests.support.processes import HVDRL, Launch, write_script

SWEEP = [*HVDRL, "sweep"]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.thorough
@pytest.mark.slow
def test_trials_keep_their_files_apart_and_a_failure_stops_no_other(launch, folder):
    script = """
        import argparse, os, pathlib, shutil, subprocess, sys, helper, torch, hvdrl
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float), parser.add_argument("--seed", type=int)
        args = parser.parse_args()
        assert subprocess.check_output("cat data/input.txt", shell=True) == b"input"
        if args.lr == 2 and args.seed == 1 and not os.environ.get("MENDED"):
            raise RuntimeError("it diverged")
        for path, mode in [("model.txt", "w"), ("runs/old/log.txt", "a"), (os.environ["SHARED"], "w")]:
            with open(path, mode) as file:
                file.write(f"{args.lr} {args.seed}")
        torch.save(args.seed, "runs/weights.pt"), os.remove("runs/weights.pt"), shutil.rmtree("scratch")
        print("trained", helper.NAME)
        for step in range(3):
            hvdrl.log({"return": args.lr * 10 + args.seed + step}, step)
    """
    given = {
        "data/input.txt": "input",
        "model.txt": "mine",
        "runs/old/log.txt": "old ",
        "runs/weights.pt": "mine",
    }
    given |= {"scratch/a/b": "mine", "helper.py": "NAME = 'well'"}
    for name, text in given.items():
        write_script(folder, text, name)
    command = [*SWEEP, "--seeds", "2", "--grid", "lr=1,2", write_script(folder, script)]
    env = {"SHARED": str(folder.parent / "shared.txt")}
    ended = launch(*command, tracking=True, env=env, timeout=240)
    assert (ended.code, ended.left) == (1, []), ended
    assert "1 of 4 trials failed:\n  lr=2 seed=1: rank 0 failed: RuntimeError: it diverged" in ended.err
    assert f"several trials wrote {env['SHARED']}" in ended.err
    listed = launch(*SWEEP, "--dry-run", *command[len(SWEEP) :]).out.splitlines()
    assert listed[::3] == [
        "done  lr=1,seed=0: train.py --lr=1 --seed=0",
        "to do lr=2,seed=1: train.py --lr=2 --seed=1",
    ]

    ended = launch(*command, tracking=True, env=env | {"MENDED": "1"})
    assert (ended.code, ended.err.count(" finished in "), "3 have finished" in ended.err) == (0, 1, True), (
        ended
    )
    assert [line.split()[:3] for line in ended.out.splitlines()[1:]] == [
        ["1", "2", "12.50"],
        ["2", "2", "22.50"],
    ]
    assert {name: (folder / name).read_text() for name in given} == given
    trial = folder / "sweeps/train/lr=2,seed=0"
    assert tree(trial / "files") == {"model.txt": "2.0 0", "runs/old/log.txt": "old 2.0 0"}
    assert "trained well" in (trial / "output.log").read_text()
    parent, children = tracking.family(folder)
    assert tracking.client(folder).get_experiment(parent.info.experiment_id).name == "train"
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert sorted(
        (run.info.run_name, run.data.params["sweep.lr"], run.data.metrics["return"]) for run in children
    ) == [(f"lr={lr} seed={seed}", str(lr), lr * 10 + seed + 2) for lr in (1, 2) for seed in (0, 1)]
    assert tracking.artifact(parent, "report/return.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_with_no_seed_flag_gets_distinct_seeds_that_repeat(launch, folder, ranks):
    script = """
        import json, random, gymnasium, numpy as np, torch, hvdrl
        free = [random.random(), np.random.default_rng().random(), float(gymnasium.make("CartPole-v1").reset()[0][0])]
        torch.manual_seed(0), np.random.seed(0)
        optimizer = torch.optim.SGD((net := torch.nn.Linear(1, 1)).parameters(), 1)
        for _ in range(2):
            net(torch.rand(1)).backward()
            optimizer.step()
            drawn = [*free, torch.rand(1).item(), np.random.rand(), np.random.default_rng().random()]
        played = hvdrl.evaluate(lambda _: random.randrange(2), "CartPole-v1", 3).returns.tolist()
        json.dump([hvdrl.gather(drawn), played], open("drawn.json", "w"))
    """
    for path, seeds in [("first", "1,2"), ("again", "2,")]:
        ended = launch(
            *SWEEP, "-np", ranks, "--seeds", seeds, "--dir", path, write_script(folder, script), timeout=240
        )
        assert (ended.code, "has no seed flag" in ended.err) == (0, True), ended
    one, two, again = (
        json.loads((folder / path / "files/drawn.json").read_text())
        for path in ("first/seed=1", "first/seed=2", "again/seed=2")
    )
    assert (again, one[1]) == (two, two[1])
    assert all(
        a != b
        for first, second in zip(one[0], two[0], strict=True)
        for a, b in zip(first, second, strict=True)
    )
    assert len({number for drawn in two[0] for number in drawn[3:]}) == 3 * ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks", [pytest.param(1, marks=pytest.mark.thorough), pytest.param(2, marks=pytest.mark.slow)]
)
def test_ctrl_c_saves_and_the_same_command_goes_on(launch, folder, ranks):
    script = """
        import argparse, os, pathlib, time, torch, hvdrl
        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int)
        seed = parser.parse_args().seed

        @hvdrl.distribute(checkpoint_dir="saved", run_name="mine")
        def main():
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in hvdrl.resumable(200, model=model, optimizer=optimizer):
                model(torch.randn(1)).backward(), optimizer.step(), hvdrl.log({"score": step}, step)
                if seed and step > 5 and os.environ.get("MARK"):
                    pathlib.Path(os.environ["MARK"]).touch(), time.sleep(0.3)

        main()
    """
    command = [*SWEEP, "-np", ranks, "-j", "1", "--seeds", "2", write_script(folder, script)]
    sweep = Launch(command, folder, {"MARK": str(mark := folder.parent / "mark")})
    sweep.wait_for(mark, 180)
    time.sleep(1)
    assert "Another sweep is running" in launch(*command).err
    sweep.process.send_signal(signal.SIGINT)
    ended = sweep.wait()
    assert (ended.code, ended.left, "1 of 2 trials have finished" in ended.err) == (130, [], True), ended
    assert [run.info.status for run in tracking.runs(folder)] == ["KILLED", "FINISHED", "KILLED"]
    assert launch(*command, tracking=True).code == 0
    assert "resumed" in next(folder.glob("sweeps/*/seed=1/output.log")).read_text()
    parent, children = tracking.family(folder)
    assert [tracking.curve(folder, run, "score") for run in children] == [
        [(step, step) for step in range(200)]
    ] * 2
    assert (parent.info.status, "mlflow.parentRunId" in parent.data.tags) == ("FINISHED", False)


@pytest.mark.thorough
def test_a_sweep_whose_first_trials_fail_alike_stops(launch, folder):
    script = write_script(folder, "import sys; sys.argv[1:]; import not_installed")
    ended = launch(*SWEEP, "--seeds", "500", "--grid", "lr=1,2", script)
    assert (ended.code, ended.left, "Traceback" in ended.err) == (1, [], True), ended
    assert (
        "failed alike" in (last := ended.err.splitlines()[-1]) and "No module named 'not_installed'" in last
    )
    assert len(list(folder.glob("sweeps/train/lr*"))) < 10


def test_flags_after_the_script_and_another_sweeps_folder_are_refused(launch, folder):
    script = write_script(folder, "")
    assert "Put it before train.py" in launch(*SWEEP, "--seeds", "2", script, "--grid", "a=1").err
    write_script(folder, '{"command": "other.py"}', "old/sweep.json")
    assert "holds another sweep, of `other.py`" in launch(*SWEEP, "--seeds", "2", "--dir", "old", script).err
