"""Each rank runs as if it were alone, whether it is ahead of rank 0 or behind it."""

import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import hvdrl
from tests.support.models import of_rank

on_ranks = pytest.mark.ranks(2, 3, via=["mpi"])
by_hand = pytest.mark.ranks(2, 3, via=["mpi"], job=False)
either_order = pytest.mark.parametrize("late", ["rank 0", "the others"])


def wait_if(late):
    time.sleep(0.1 * (of_rank(True, False, False) == (late == "rank 0")))


def step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


def seen(folder="."):
    return {
        str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()
    }


def contents(folder="."):
    """As rank 0 has them."""
    hvdrl.barrier()
    return hvdrl.gather(seen(folder))[0]


def aside():
    return {path.partition("/")[2]: text for path, text in seen(".hvdrl-aside").items()}


@hvdrl.main_only
def prepare(**files):
    for name, text in files.items():
        Path(name).write_text(text)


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
    mine = list(hvdrl.gather(hvdrl.shard(names))[hvdrl.rank()])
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
    assert sorted(contents()["results"].split()) == sorted(seen()["results"].split()) == [*"abcdef", "header"]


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
    assert (
        contents()
        == seen()
        == {"results": "[1, 2]", "log.1": "log", "backup/results": "[1]", "backup/log": "log"}
    )
    wait_if(late)
    shutil.rmtree("backup")
    os.makedirs("backup")
    assert os.listdir("backup") == []
    assert sorted(contents()) == ["log.1", "results"]


@on_ranks
def test_each_share_is_renamed_and_removed():
    prepare(**dict.fromkeys("abcdef", "x"), **dict.fromkeys("ABCDEF", "x"))
    for name in hvdrl.shard("abcdef"):
        os.rename(name, f"{name}.done")
        os.remove(name.upper())
    assert sorted(contents()) == [f"{name}.done" for name in "abcdef"]


@by_hand
def test_a_log_that_is_older_than_the_job_is_rank_0s():
    with open("log", "w") as log:
        hvdrl.barrier()
        hvdrl.distribute(lambda: log.write(of_rank("0", "11", "222")))()
    assert contents()["log"] == "0"


@on_ranks
def test_ranks_can_signal_through_declared_files():
    declared = hvdrl.local(Path(f"from {hvdrl.rank()}"))
    declared.touch()
    deadline = time.monotonic() + 20
    while len(os.listdir()) < hvdrl.size():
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


@by_hand
def test_a_rank_keeps_what_it_wrote_and_the_job_leaves_rank_0s(capsys):
    own = of_rank("0", "1", "2")
    prepare(notes="earlier ")

    @hvdrl.distribute
    def train():
        os.mkdir("replay")
        Path("config").write_text("same")
        for episode in range(3):
            Path(f"replay/{episode}.txt").write_text(own)
            Path(f"replay/{episode} of {own}.txt").write_text(own)
            with open("notes", "a") as notes:
                notes.write(own)
            step()
            hvdrl.barrier()
            assert list(seen("replay").values()) == [own] * 2 * (episode + 1)
        assert Path("notes").read_text() == f"earlier {own * 3}"

    train()
    hvdrl.barrier()
    assert (list(seen("replay").values()), Path("notes").read_text()) == (["0"] * 6, "earlier 000")
    assert sorted(aside()) == sorted(
        f"rank{rank}/{name}"
        for rank in range(1, hvdrl.size())
        for name in [
            "notes",
            *(f"replay/{episode}{mark}.txt" for episode in range(3) for mark in ("", f" of {rank}")),
        ]
    )
    assert capsys.readouterr().err.count("are kept in") == (own == "0")


@by_hand
def test_equal_files_leave_nothing_aside_and_large_ones_share_their_space():
    @hvdrl.distribute
    def train():
        Path("model").write_bytes(bytes(5 << 20))
        step()
        hvdrl.barrier()
        assert hvdrl.gather(os.stat("model").st_ino) == [os.stat("model").st_ino] * hvdrl.size()
        if of_rank(False, True, True):
            with open("model", "r+b") as file:
                file.write(b"own")
        assert hvdrl.gather(Path("model").read_bytes()[:3])[:2] == [bytes(3), b"own"]
        Path("model").write_bytes(b"same")

    train()
    hvdrl.barrier()
    assert os.listdir() == ["model"]


@on_ranks
@pytest.mark.parametrize("how", ["main_only", "is_main"])
def test_what_rank_0_writes_for_all_replaces_their_own(how):
    Path("model").write_text(of_rank("0", "1", "2"))
    step()
    if how == "main_only":
        prepare(model="best")
    else:
        if hvdrl.is_main():
            Path("model").write_text("best")
        hvdrl.barrier()
    assert Path("model").read_text() == "best"


@on_ranks
def test_what_a_library_writes_on_rank_0_alone_is_listed():
    os.mkdir("logs")
    Path("logs/config.json").write_text("same")
    if of_rank(True, False, False):
        Path("logs/best.ckpt").write_text("best")
    step()
    assert seen("logs") == {"config.json": "same", "best.ckpt": "best"}


@on_ranks
def test_a_name_that_another_rank_only_got_to_first_stays_its_own():
    if hvdrl.rank() == 1:
        Path("episode").write_text("1")
    assert contents() == {"episode": "1"}
    if hvdrl.rank() == 0:
        Path("episode").write_text("0")
    step()
    assert hvdrl.gather(Path("episode").read_text())[:2] == ["0", "1"]


@by_hand
def test_one_file_for_different_shares_is_kept_aside_and_said(capsys):
    def evaluate():
        with open("results", "w") as results:
            results.writelines(hvdrl.shard("abcdef"))

    hvdrl.distribute(evaluate)()
    assert capsys.readouterr().err.count("such as results, are kept") == hvdrl.is_main()
    assert sorted("".join(contents().values())) == list("abcdef")


@on_ranks
def test_lines_of_a_training_are_not_joined():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with open("log", "a") as log:
        for _ in range(2):
            optimizer.step()
            print("loss on", hvdrl.rank(), file=log)
        for task in hvdrl.shard(range(3)):
            print("task", task, file=log)
    assert sorted(contents()["log"].splitlines()) == ["loss on 0"] * 2 + ["task 0", "task 1", "task 2"]


@on_ranks
def test_a_removal_on_another_rank_alone_changes_only_its_view():
    prepare(a="a", b="b")
    os.remove(of_rank("a", "b", "b"))
    assert (contents(), "b" in seen()) == ({"b": "b"}, of_rank(True, False, False))


@by_hand
@pytest.mark.parametrize("knows_rank", [False, True])
def test_a_folder_named_from_the_clock_is_there_once(knows_rank):
    def train():
        time.sleep(0.002 * (hvdrl.rank() if knows_rank else of_rank(0, 1, 2)))
        folder = Path("runs", str(time.time()))
        SummaryWriter(folder).close() if knows_rank else folder.mkdir(parents=True)
        step()
        hvdrl.barrier()
        (folder / "model").write_text(of_rank("0", "1", "2"))
        assert len(hvdrl.main_only(os.listdir)("runs")) == 1
        return folder

    assert (hvdrl.distribute(train)() / "model").read_text() == of_rank("0", "1", "2")
    hvdrl.barrier()
    (folder,) = (path for path in Path("runs").iterdir() if not path.is_symlink())
    assert ((folder / "model").read_text(), len(aside())) == ("0", hvdrl.size() - 1)


@on_ranks
@either_order
@pytest.mark.parametrize("how", ["shell", "system", "absolute"])
def test_programs_have_the_ranks_view(late, how):
    hvdrl.main_only(os.makedirs)("case/out")
    prepare(**{"case/template": "template ", "case/out/result": "old"})
    case = f"'{os.getcwd()}/case'" if how == "absolute" else "case"
    command = f"cat {case}/template {case}/input > {case}/out/result"
    for turn in range(3):
        wait_if(late) if turn == 0 else None
        Path("case/input").write_text(own := f"{of_rank(0, 1, 2)}.{turn}")
        os.system(command) if how == "system" else subprocess.run(command, shell=True, check=True)
        step()
        assert Path("case/out/result").read_text() == f"template {own}"
    assert contents("case") == {"template": "template ", "input": "0.2", "out/result": "template 0.2"}


@on_ranks
def test_mapped_files_and_databases_are_each_ranks_own():
    own = of_rank(1, 2, 3)
    hvdrl.main_only(
        lambda: sqlite3.connect("results.db", isolation_level=None).execute("create table t (x)") and 0
    )()
    rows = torch.from_file("rows", shared=True, size=4), np.memmap("array", "f4", "w+", shape=4)
    store = sqlite3.connect("results.db", isolation_level=None)
    rows[0][:] = rows[1][:] = own
    store.execute("insert into t values (?)", [own])
    hvdrl.barrier()
    assert [*rows[0].tolist(), *rows[1].tolist(), *np.fromfile("rows", "f4")] == [own] * 12
    assert store.execute("select * from t").fetchall() == [(own,)]
