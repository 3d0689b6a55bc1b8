"""A worker: d3rlpy's `fit` with default networks and batch 256. Arguments: how, then the algorithms."""

import os
import sys
from contextlib import suppress
from typing import Any

import d3rlpy
import numpy as np

import hvdrl
from hvdrl.benchmarks.launches import own_device
from hvdrl.benchmarks.rounds import Stopwatch


class Enough(Exception):
    pass


def dataset(transitions: int, seed: int = 0) -> d3rlpy.dataset.MDPDataset:
    """Random numbers in the shape of a MuJoCo locomotion task."""
    rng = np.random.Generator(np.random.PCG64(seed))  # Unlike `default_rng`, alike on all ranks at any time.
    observations = rng.standard_normal((transitions, 17), dtype=np.float32)
    actions = rng.random((transitions, 6), dtype=np.float32) * 2 - 1
    return d3rlpy.dataset.MDPDataset(
        observations, actions, actions[:, 0].copy(), np.arange(1, transitions + 1) % 1000 == 0
    )


def fit(name: str, device: str, ddp: bool, stopwatch: Stopwatch) -> None:
    """`name` is an algorithm's, as in "SAC" or "SAC-compiled"."""
    kind, _, compiled = name.partition("-")
    config = getattr(d3rlpy.algos, f"{kind}Config")(batch_size=256, compile_graph=bool(compiled))
    algo = config.create(device=device, enable_ddp=ddp)
    update = algo.update

    def timed_update(batch: Any) -> Any:
        stopwatch.sampled()
        return update(batch)

    def callback(*arguments: Any) -> None:
        if not stopwatch.stepped():
            raise Enough

    algo.update = timed_update
    with suppress(Enough):
        # Without hvdrl, ranks that start in the same second race for one log folder.
        algo.fit(dataset(100_000), n_steps=10**7, callback=callback, experiment_name=f"{name}{os.getpid()}")


def main(how: str, *names: str) -> None:
    device = own_device(how)
    if how == "ddp":
        d3rlpy.seed(d3rlpy.distributed.init_process_group("gloo" if device == "cpu:0" else "nccl"))
    stopwatch = Stopwatch(settling=1)
    for name in names:
        fit(name, device, how == "ddp", stopwatch)
    if how == "ddp":
        d3rlpy.distributed.destroy_process_group()


if __name__ == "__main__":
    (hvdrl.distribute(main) if sys.argv[1] == "hvdrl" else main)(*sys.argv[1:])
