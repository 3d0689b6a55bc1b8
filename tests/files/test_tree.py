"""A launch on several ranks leaves the files that one process leaves, and loses none when it fails."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.processes import Launch, hvdrl_run, slow, write_script

EVERY_WAY = Path(__file__).with_name("every_way.py")


def tree(folder):
    """Some formats hold the time or a random mark, so those are compared by name."""
    found = {}
    for path in folder.rglob("*"):
        name = re.sub(r"tfevents\..*", "tfevents", str(path.relative_to(folder)))
        by_name = path.is_dir() or "dated/" in name or "tfevents" in name
        found[name] = path.is_symlink(), None if by_name else path.read_bytes()
    return found


@pytest.mark.thorough
@pytest.mark.slow
def test_a_script_that_writes_in_every_way(launch, folder):
    alone = launch(sys.executable, EVERY_WAY)
    assert alone.code == 0, alone
    expected, temporary = tree(folder / "out"), folder / "temporary"
    temporary.mkdir()
    shutil.rmtree(folder / "out")
    ended = launch(*hvdrl_run(3), "--check-every", "4", EVERY_WAY, env={"TMPDIR": str(temporary)})
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    assert (tree(folder / "out"), len(expected) > 30) == (expected, True)
    assert not list(temporary.glob("hvdrl-*"))
    (kept,) = folder.glob(".hvdrl-aside/*/rank2/out/config.json")
    assert kept.read_text() == '"rank 0 and more and more"'


@pytest.mark.thorough
def test_a_ranks_own_log_that_is_never_closed_is_whole(launch, folder):
    script = """
        import atexit, torch, hvdrl
        name = "ab"[hvdrl.rank()]
        log = open(name, "w")
        print("before", file=log, flush=True)
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        hvdrl.barrier()
        assert open("b").read().startswith("before")
        print("buffered", file=log)
        atexit.register(print, "at exit", file=log, flush=True)
    """
    ended = launch(*hvdrl_run(2), write_script(folder, script))
    assert ended.code == 0, ended
    assert {(folder / name).read_text() for name in "ab"} == {"before\nbuffered\nat exit\n"}


@pytest.mark.slow
def test_code_after_the_job_can_use_a_name_from_the_clock(launch, folder):
    script = """
        import os, pathlib, time, torch, hvdrl

        @hvdrl.distribute
        def train():
            run = pathlib.Path("runs", str(time.time()))
            run.mkdir(parents=True)
            os.chdir(run)
            assert pathlib.Path.cwd().parent.name == "runs"
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
            hvdrl.barrier()
            pathlib.Path("model").write_text("same")
            return pathlib.Path.cwd()

        assert (train() / "model").read_text() == open("model").read() == "same"
    """
    launcher = [Path(sys.executable).with_name("horovodrun"), "-np", "2", sys.executable]
    ended = launch(*launcher, write_script(folder, script))
    assert ended.code == 0, ended
    assert (
        len(list(folder.glob("runs/*"))),
        len(list(folder.glob(".hvdrl-aside/*/rank1/runs/*/model"))),
    ) == (1, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [slow("raise ValueError"), "os.kill(os.getpid(), 9)"])
def test_a_job_that_fails_loses_no_ranks_files(folder, fault):
    script = f"""
        import os, pathlib, time, torch, hvdrl
        for name in hvdrl.shard(["a", "b", "c", "d"]):
            pathlib.Path(name).write_text("new")
        pathlib.Path("shared").write_text(str(hvdrl.rank()))
        time.sleep(600 if hvdrl.is_main() else 0.5)
        {fault}
    """
    (folder / "d").write_text("old")
    ended = Launch([*hvdrl_run(2), "--no-tracking", write_script(folder, script)], folder).wait()
    found = {name: (folder / name).read_text() for name in ["a", "c", "d", "shared"]}
    assert found == {"a": "new", "c": "new", "d": "old", "shared": "0"}, ended
    kept = {path.name: path.read_text() for path in folder.glob(".hvdrl-aside/**/*") if path.is_file()}
    placed = {path.name: path.read_text() for path in folder.glob("b")}
    assert (kept | placed, bool(placed)) == ({"b": "new", "d": "new", "shared": "1"}, "raise" in fault), ended
    assert "rank 1" in ended.err.splitlines()[-1]
