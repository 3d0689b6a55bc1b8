"""Each rank runs as if it were alone, whether it is ahead of rank 0 or behind it."""

import itertools
import json
import os
import pickle
import random
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from datetime import datetime
from pathlib import Path

import pytest
import torch

import hvdrl
from tests.support.models import warnings_of

pytestmark = pytest.mark.filterwarnings("ignore:No optimizer stepped")
on_ranks = pytest.mark.ranks(2, 3, via=["mpi"])
by_hand = pytest.mark.ranks(2, 3, via=["mpi"], job=False)
either_order = pytest.mark.parametrize("late", ["rank 0", "the others"])


def wait_if(late):
    time.sleep(0.1 * ((hvdrl.rank() == 0) == (late == "rank 0")))


def step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


def contents(folder="."):
    hvdrl.barrier()
    return {
        str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()
    }


@hvdrl.main_only
def prepare(**files):
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.ranks
def test_rank_0_writes_the_checkpoint_and_all_can_load_it():
    torch.save(hvdrl.rank(), "model.tmp")
    os.replace("model.tmp", "model.pt")
    assert torch.load("model.pt") == hvdrl.rank()
    hvdrl.barrier()
    assert torch.load("model.pt") == 0
    assert os.listdir() == ["model.pt"]


@pytest.mark.ranks
def test_files_that_are_a_ranks_own_are_kept():
    torch.save(hvdrl.rank(), f"replay_{hvdrl.rank()}.pt")
    if hvdrl.rank() == 1:
        torch.save("mine", Path("debug.pt"))
    if hvdrl.is_main():
        torch.save(7, "best.pt")
    hvdrl.barrier()
    found = {name: torch.load(name) for name in os.listdir()}
    assert found == {"replay_0.pt": 0, "replay_1.pt": 1, "debug.pt": "mine", "best.pt": 7}


@on_ranks
def test_shares_of_files_are_all_kept_and_any_collective_shows_them():
    names = [f"episode_{number:06d}" for number in range(6)]
    mine = list(hvdrl.gather(hvdrl.shard(names))[hvdrl.rank()])  # So that the source does not tell.
    for name in mine:
        torch.save(name, f"{name}.pt")
    hvdrl.sum(1)
    assert {name: torch.load(f"{name}.pt") for name in names} == dict(zip(names, names, strict=True))


@on_ranks
@either_order
def test_lines_appended_for_shares_make_one_file(late):
    wait_if(late)
    Path("results").write_text("header\n")
    for name in hvdrl.shard("abcdef"):
        with open("results", "a") as results:
            print(name, file=results)
    assert sorted(contents()["results"].split()) == [*"abcdef", "header"]


@by_hand
def test_one_file_for_different_shares_is_kept_aside_and_said():
    def evaluate():
        with open("results", "w") as results:
            for name in hvdrl.shard("abcdef"):
                results.write(name)

    said, _ = warnings_of(evaluate)
    assert sum("results was written twice" in text for text in said) == 1
    assert sorted("".join(contents().values())) == list("abcdef")


@on_ranks
@either_order
def test_handles_and_appends_give_rank_0s_files(late):
    prepare(notes="earlier\n")
    own = str(hvdrl.rank()) * (1 + hvdrl.rank())
    with open("binary", "wb") as binary:
        for turn in range(3):
            wait_if(late)
            pickle.dump(own, binary)
            with open("notes", "a") as notes:
                print(own, file=notes)
            assert Path("notes").read_text().split() == ["earlier", *[own] * (turn + 1)]
            hvdrl.assert_in_sync()
    assert pickle.loads(Path("binary").read_bytes()) == own
    hvdrl.barrier()
    assert Path("binary").read_bytes() == pickle.dumps("0") * 3
    assert Path("notes").read_text() == "earlier\n0\n0\n0\n"


@on_ranks
@either_order
def test_making_and_numbering_is_as_in_one_process(late):
    hvdrl.main_only(os.makedirs)("runs/0")
    for expected in (1, 2):
        wait_if(late)
        assert len(next(os.walk("runs"))[1]) == expected
        assert not os.path.exists(f"runs/{expected}")
        os.makedirs(f"runs/{expected}/logs")
        open(f"runs/{expected}/logs/only", "x").close()
        for taken in range(expected + 1):
            with pytest.raises(FileExistsError):
                os.mkdir(f"runs/{taken}")
        step()
    assert contents("runs") == {"1/logs/only": "", "2/logs/only": ""}


@on_ranks
@either_order
def test_changing_removing_and_renaming_earlier_files(late):
    prepare(results="[1]", old="old", log="log")
    hvdrl.main_only(shutil.copytree)(".", "run")
    wait_if(late)
    results = json.loads(Path("results").read_text())
    Path("results").write_text(json.dumps([*results, 2]))
    assert os.path.getsize("old") == 3
    os.remove("old")
    os.rename("log", "log.1")
    os.rename("run", "backup")
    os.remove("backup/old")
    assert sorted(os.listdir()) == ["backup", "log.1", "results"]
    assert (Path("results").read_text(), Path("log.1").read_text()) == ("[1, 2]", "log")
    with pytest.raises(FileNotFoundError):
        os.remove("old")
    assert contents() == {"results": "[1, 2]", "log.1": "log", "backup/results": "[1]", "backup/log": "log"}
    wait_if(late)
    shutil.rmtree("backup")
    os.makedirs("backup")
    assert os.listdir("backup") == []
    assert sorted(contents()) == ["log.1", "results"]


@by_hand
def test_a_removal_that_rank_0_does_not_make_is_not_made_and_is_said():
    prepare(a="a", b="b")
    name = "ab"[bool(hvdrl.rank())]
    said, _ = warnings_of(lambda: os.remove(name))
    assert (contents(), sum("has removed or renamed" in text for text in said)) == (
        {"b": "b"},
        1,
    )


@on_ranks
def test_each_share_is_renamed_and_removed():
    prepare(**dict.fromkeys("abcdef", "x"), **dict.fromkeys("ABCDEF", "x"))
    for name in hvdrl.shard("abcdef"):
        os.rename(name, f"{name}.done")
        os.remove(name.upper())
    assert sorted(contents()) == [f"{name}.done" for name in "abcdef"]


@by_hand
@pytest.mark.parametrize("form", ["%s.%f", "%y-%m-%d_%H-%M-%S-%f", "ppo_%Y%m%dT%H%M%S.%f"])
def test_a_folder_named_from_the_clock_is_there_once(form, capsys):
    def train():
        time.sleep(0.002 * hvdrl.rank())
        folder = Path("runs", datetime.now().strftime(form))
        folder.mkdir(parents=True)
        assert len(set(hvdrl.gather(folder))) == hvdrl.size()
        (folder / "config").write_text("same")
        step()
        hvdrl.barrier()
        (folder / "curve").write_text(str(hvdrl.rank()))
        assert (folder / "config").read_text() == "same"
        return len(hvdrl.main_only(os.listdir)("runs"))

    assert hvdrl.distribute(train)() == 1
    (folder,) = (path for path in Path("runs").iterdir() if not path.is_symlink())
    assert contents(folder) == {"config": "same", "curve": "0"}
    assert sorted(contents(".hvdrl-aside").values()) == [str(rank) for rank in range(1, hvdrl.size())]
    assert capsys.readouterr().err.count("from the clock") == hvdrl.is_main()


@by_hand
def test_a_log_that_is_older_than_the_job_is_rank_0s():
    with open("log", "w") as log:
        hvdrl.barrier()
        hvdrl.distribute(lambda: log.write(str(hvdrl.rank()) * (1 + hvdrl.rank())))()
    assert contents() == {"log": "0"}


@on_ranks
def test_a_guard_that_every_rank_passes_is_no_guard():
    args = Namespace(local_rank=-1)

    def is_main_process():
        return True

    wait_if("the others")
    if args.local_rank in (-1, 0) and is_main_process():
        os.makedirs("out")
        Path("out/log").write_text(str(hvdrl.rank()))
    assert contents() == {"out/log": "0"}


@on_ranks
def test_ranks_can_signal_through_guarded_and_declared_files():
    declared = hvdrl.local(Path(f"from {hvdrl.rank()}"))
    declared.touch()
    if hvdrl.rank() == 1:
        Path("guarded").touch()
    deadline = time.monotonic() + 20
    while len(os.listdir()) <= hvdrl.size():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_ranks
def test_temporary_folders_caches_and_devices_are_left_alone():
    os.makedirs(".cache", exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mine") as folder, open(os.devnull, "w") as nowhere:
        for path in (f"{folder}/file", f".cache/{os.getpid()}"):
            Path(path).write_text("real")
            assert subprocess.check_output(f"cat {path}", shell=True) == b"real"
        assert nowhere.name == os.devnull


@pytest.mark.ranks(via=["mpi"], file_overlay=False)
def test_the_overlay_can_be_turned_off():
    with open("log", "a") as log:
        log.write("x")
    assert contents() == {"log": "xx"}


@on_ranks
def test_the_patched_functions_pass_for_the_built_in_ones():
    holder = type("Holder", (), {"stat": os.stat})()
    assert (holder.stat(".") == os.stat("."), os.stat in os.supports_dir_fd) == (True, True)
    assert pickle.loads(pickle.dumps(os.remove)) is os.remove


NAMES = ["a", "b", "d", "e", "d/a", "d/b", "e/a", "d/e", "d/e/a"]
ACTIONS = {
    "write": lambda path, other: path.write_text(other.name),
    "append": lambda path, other: path.open("a", buffering=1).close(),
    "read": lambda path, other: path.read_text(),
    "mkdir": lambda path, other: path.mkdir(),
    "makedirs": lambda path, other: os.makedirs(path, exist_ok=True),
    "unlink": lambda path, other: path.is_file() and path.unlink(),
    "rmdir": lambda path, other: path.is_dir() and path.rmdir(),
    "rmtree": lambda path, other: path.is_dir() and shutil.rmtree(path),
    "replace": lambda path, other: path.is_file() and not other.is_dir() and os.replace(path, other),
    "move": lambda path, other: path not in other.parents and not other.exists() and os.rename(path, other),
}


def act(root, seed, between):
    """What a random program sees after each of its actions."""
    chance, seen = random.Random(seed), []
    root.mkdir()
    for _ in range(40):
        name, path, other = chance.choice(list(ACTIONS)), *chance.choices(NAMES, k=2)
        try:
            # A write into a folder that rank 0 has just made is meant to succeed.
            fits = name == "makedirs" or all((root / given).parent.is_dir() for given in (path, other))
            result = fits and ACTIONS[name](root / path, root / other)
        except OSError:
            result = "error"
        listed = {str(p.relative_to(root)): p.is_dir() or p.read_text() for p in root.rglob("*")}
        seen.append((name, path, other, result, listed))
        between(chance.random())
    return seen


@on_ranks
@pytest.mark.parametrize("first", [0, 1])
def test_random_programs_see_what_they_see_alone(first):
    """Between two barriers the ranks take turns, so each meets the disk as far ahead or behind as can be."""
    turns, place, count = hvdrl.local(Path("turns")), (hvdrl.rank() - first) % hvdrl.size(), itertools.count()
    turns.mkdir(exist_ok=True)

    def between(draw):
        if draw < 0.2:
            turn = next(count)
            (turns / f"{turn}-{place}").touch()
            hvdrl.barrier()
            deadline = time.monotonic() + 10
            while place and not (turns / f"{turn + 1}-{place - 1}").exists():
                assert time.monotonic() < deadline
                time.sleep(0.001)

    for seed in range(int(os.environ.get("PROGRAMS", 8))):
        with tempfile.TemporaryDirectory() as private:
            expected = act(Path(private, "root"), seed, lambda draw: None)
        between(0)
        seen = act(Path(f"program{seed}"), seed, between)
        (turns / f"{next(count)}-{place}").touch()
        wrong = [pair for pair in zip(seen, expected, strict=True) if pair[0] != pair[1]]
        assert not any(found := hvdrl.gather(wrong[:1])), (
            f"{found} in {[s[:3] for s in seen if s[3] is not False]}"
        )
