"""How the set-up of d3rlpy's `fit`, and its memory, grow with the dataset."""

import gc
import time
from pathlib import Path

import d3rlpy
import numpy as np
import psutil

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.d3rlpy_fit import dataset
from hvdrl.benchmarks.launches import commands, report, result_of

SMALL, LARGE = 1_000_000, 10_000_000


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    found = result_of(commands("horovodrun", ranks, "scale"))
    small, large = np.array(found["seconds"]).T
    (whole, whole_added), (part, part_added) = found["memory"]
    rows = [
        [f"from `fit` to its first step, {SMALL:,} transitions, s", tables.spread(small)],
        [f"the same, {LARGE:,} transitions, s", tables.spread(large)],
        ["their ratio", tables.spread(large / small, 1)],
        [f"a rank that loads all {LARGE:,}: the dataset, and what `fit` adds, MB", f"{whole}, {whole_added}"],
        ["a rank that loads its own part: the same, MB", f"{part}, {part_added}"],
    ]
    tables.show(f"Large datasets, {ranks} ranks", ["", "measured"], rows)


def first_step(data: d3rlpy.dataset.MDPDataset) -> tuple[float, int]:
    """The seconds until it has been taken, and the resident megabytes then."""
    reached = []
    hvdrl.barrier()
    start = time.perf_counter()
    d3rlpy.algos.SACConfig().create().fit(
        data, 1, 1, callback=lambda *_: reached.append((time.perf_counter() - start, _megabytes()))
    )
    return reached[0]


def memory(transitions: int, seed: int) -> tuple[int, int]:
    before = _megabytes()
    data = dataset(transitions, seed=seed)
    loaded = _megabytes()
    return loaded - before, first_step(data)[1] - loaded


def _megabytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss // 10**6


@hvdrl.distribute(tracking=False)
def main() -> None:
    first_step(dataset(10_000))  # torch loads much of itself at the first step.
    own_part = memory(LARGE // hvdrl.size(), seed=hvdrl.rank())
    whole = memory(LARGE, seed=0)
    datasets = [dataset(SMALL), dataset(LARGE)]
    seconds = [[first_step(data)[0] for data in datasets] for _ in range(5)]
    if hvdrl.is_main():
        report({"seconds": seconds, "memory": [whole, own_part]})


if __name__ == "__main__":
    main()
