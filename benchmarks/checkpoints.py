"""How long a checkpoint holds up a job that has a million transitions from pixels."""

import os
import pickle
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, report, result_of

_FRAME = (84, 84)
_NEW = 0.02  # Of the buffer, between two checkpoints.
_KINDS = {"array": "an array", "deque": "a deque of tuples"}


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    size = min(10**6, psutil.virtual_memory().available // 2 // int(np.prod(_FRAME)))
    rows = []
    for kind, name in _KINDS.items():
        found = result_of(commands("python", 1, "checkpoints", kind, size, rounds))
        ratios = np.divide(found["whole"], found["seconds"])
        figures = (tables.spread(found[key], 1) for key in ("seconds", "whole"))
        rows.append(
            [name, f"{found['first']:.1f}", *figures, tables.spread(ratios, 1), f"{found['megabytes']:.0f}"]
        )
    header = ["", "first, s", "later, s", "writing it whole, s", "times as fast", "MB written"]
    tables.show(f"{size:,} frames of 84 by 84 bytes, {_NEW:.0%} of them new, {rounds} rounds", header, rows)


def _write_whole(replay: Any) -> float:
    """The quickest that a script can do by itself."""
    began = time.perf_counter()
    with open("whole", "wb") as file:
        if isinstance(replay, np.ndarray):
            replay.tofile(file)
        else:
            pickler = pickle.Pickler(file, 5)
            pickler.fast = True  # With no memo, which would keep a copy of each frame.
            pickler.dump(replay)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    os.unlink("whole")
    return seconds


def _measure(kind: str, size: int, rounds: int) -> dict[str, Any]:
    replay: Any = np.zeros((size, *_FRAME), np.uint8) if kind == "array" else deque(maxlen=size)
    frame, added = np.random.default_rng(0).integers(256, size=_FRAME, dtype=np.uint8), 0
    stalls: list[float] = []
    whole: list[float] = []
    written: list[int] = []
    turns = hvdrl.resumable(rounds + 2)
    next(turns)
    for turn in range(rounds + 1):
        for _ in range(int(size * _NEW) if turn else size):
            frame.reshape(-1)[:8].view(np.int64)[0] = added
            if kind == "array":
                replay[added % size] = frame
            else:
                replay.append((frame.copy(), added % 4, 1.0, False))
            added += 1
        before, began = set(map(os.path.basename, Path("saved").glob("loop*/*.pack"))), time.perf_counter()
        next(turns)
        stalls.append(time.perf_counter() - began)
        files = max(Path("saved").glob("loop*")).iterdir()
        written.append(sum(file.stat().st_size for file in files if file.name not in before))
        if turn:
            whole.append(_write_whole(replay))
    return {
        "first": stalls[0],
        "seconds": stalls[1:],
        "whole": whole,
        "megabytes": np.median(written[1:]) / 1e6,
    }


if __name__ == "__main__":
    job = hvdrl.distribute(_measure, checkpoint_dir="saved", checkpoint_every=1, tracking=False)
    report(job(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
