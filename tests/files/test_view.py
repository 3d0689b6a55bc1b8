"""One body runs against the real disk and against a rank's view of it. The real disk says what is right."""

import os
import random
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from hvdrl.base.patches import Patches
from hvdrl.files.overlay import Overlay
from hvdrl.files.scope import ASIDE, Scope
from hvdrl.files.view import Recorder
from hvdrl.intercept import files

NAMES = ["a", "b", "c", "d", "e", "d/a", "d/b", "e/a", "d/e", "d/e/a"]


def written(mode):
    def write(path, other):
        with open(path, mode) as file:
            file.write(other)

    return write


def mapped(path, other):
    np.memmap(path, "u1", "r+")[0] = ord(other[-1])


def in_shell(path, other):
    done = subprocess.run(f"cat {path} > made && mv -T made {other}", shell=True, capture_output=True)
    return done.returncode


CALLS = {
    **{mode: written(mode) for mode in ("w", "a", "x", "r+")},
    "mkdir": lambda path, _: os.mkdir(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "remove": lambda path, _: os.remove(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "replace": lambda path, other: os.replace(path, other),
    "rename": lambda path, other: os.rename(path, other),
    "copyfile": shutil.copyfile,
    "copytree": shutil.copytree,
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "truncate": lambda path, _: os.truncate(path, 1),
    "read": lambda path, _: Path(path).read_text(),
    "size": lambda path, _: os.path.isfile(path) and os.path.getsize(path),
    "listdir": lambda path, _: sorted(os.listdir(path)),
    "mapped": mapped,
}


def tree():
    found = {}
    for folder, folders, names in os.walk("."):
        found |= dict.fromkeys(os.path.join(folder, name) for name in folders)
        found |= {os.path.join(folder, name): Path(folder, name).read_text() for name in names}
    return {path: text for path, text in found.items() if ASIDE not in path}


def act(seed, calls, strict):
    """A rank may write into a folder that rank 0 has just made, so not every missing one is an error."""
    draw, seen = random.Random(seed), []
    for _ in range(40):
        name, path, other = draw.choice(list(calls)), *draw.choices(NAMES, k=2)
        if name == "copytree" and other.startswith(
            path
        ):  # It would copy its own copy, in the order of a listing.
            continue
        if not (strict or all(os.path.isdir(os.path.dirname(f"./{each}")) for each in (path, other))):
            continue
        try:
            result = calls[name](path, other)
        except (OSError, ValueError) as error:
            result = "missing" if isinstance(error, (FileNotFoundError, NotADirectoryError)) else "refused"
            result = (
                "failed" if name in ("rename", "replace") else result
            )  # Of two faults, either may be named.
        seen.append((name, path, other, result, tree()))
    return seen


@contextmanager
def in_a_used_folder(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (folder / name).write_text(f"old {name}")
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def viewed(view):
    files.install(patches := Patches(), view)
    try:
        yield
    finally:
        patches.undo()


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 24))))
@pytest.mark.parametrize("rank_0", ["behind", "ahead"])
def test_random_calls(tmp_path, seed, rank_0):
    calls = CALLS | ({"shell": in_shell} if seed % 4 == 0 and rank_0 == "behind" else {})
    with in_a_used_folder(tmp_path / "real"):
        expected = act(seed, calls, rank_0 == "behind")
    for name in "01":
        (tmp_path / name).mkdir()
    with in_a_used_folder(tmp_path / "job"):
        recorder = Recorder(f"{tmp_path}/0", Scope(), lambda: 1)
        if rank_0 == "ahead":
            with viewed(recorder):
                assert act(seed, calls, False) == expected
        before = tree()
        aside = f"{tmp_path}/job/{ASIDE}/rank1"
        with viewed(Overlay(f"{tmp_path}/1", Scope(), lambda: 1, aside, recorder.folder, time.time())):
            seen = act(seed, calls, rank_0 == "behind")
        for step, (ours, real) in enumerate(zip(seen, expected, strict=True)):
            assert ours == real, (
                f"{ours}, not {real[3:]}, after {[call[:3] for call in seen[:step] if not call[3]]}"
            )
        assert tree() == before
