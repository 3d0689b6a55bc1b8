"""What a rank's view of the disk adds to Python's file calls."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, report, result_of
from hvdrl.host.placement import placement

_FOLDERS, _FILES, _ROUNDS = 100, 100, 7
_PATHS = [f"data/{folder}/{file}.npz" for folder in range(_FOLDERS) for file in range(_FILES)]


def _write(path: str) -> None:
    with open(path, "wb") as file:
        file.write(b"episode")


def _read(path: str) -> None:
    with open(path, "rb") as file:
        file.read()


_CALLS: dict[str, Callable[[], object]] = {
    "os.walk": lambda: list(os.walk("data")),
    "os.stat": lambda: [os.stat(path) for path in _PATHS],
    "open and read": lambda: list(map(_read, _PATHS)),
    "open and write": lambda: list(map(_write, (f"{path}.new" for path in _PATHS))),
    "os.remove": lambda: list(map(os.remove, _PATHS)),
}


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    found = result_of(commands("horovodrun", 2, "files"))
    rows = [[name, *(tables.spread(own[name], 1) for own in found)] for name in _CALLS]
    tables.show(f"{len(_PATHS):,} files, times plain Python's CPU time", ["", "rank 0", "rank 1"], rows)


def _seconds() -> list[float]:
    marks = [time.thread_time()]
    for call in _CALLS.values():
        call()
        marks.append(time.thread_time())
    return list(np.diff(marks))


def _start_in(folder: str, fills: bool) -> None:
    for path in _PATHS if fills else ():
        os.makedirs(os.path.dirname(f"{folder}/{path}"), exist_ok=True)
        _write(f"{folder}/{path}")
    hvdrl.barrier()
    os.chdir(folder)


if __name__ == "__main__":
    rank, home, ratios = placement().rank, os.getcwd(), []
    for number in range(_ROUNDS):
        _start_in(f"{home}/plain{rank}", True)
        plain = _seconds()
        _start_in(f"{home}/job{number}", rank == 0)
        ratios.append(np.divide(hvdrl.distribute(_seconds, tracking=False)(), plain))
        shutil.rmtree(f"{home}/plain{rank}")
    everywhere = hvdrl.gather(dict(zip(_CALLS, np.transpose(ratios).tolist(), strict=True)))
    os.chdir(home)
    if rank == 0:
        report(everywhere)
