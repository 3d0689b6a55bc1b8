"""Checks the cost model on hosts that are network namespaces. A sleep stands in for the GPU's work."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hvdrl
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.cost_model import Link, Workload, step_seconds
from hvdrl.benchmarks.launches import commands, report, result_of

WORK = Workload(compute=0.030, gradients=[48_000, 24_000, 4])
_NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_LARGE_MESSAGE = 48_000


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    if os.geteuid() or not all(map(shutil.which, ["ip", "vde_switch", "wirefilter"])):
        raise hvdrl.SetupError(
            "This benchmark makes network namespaces. Run it as root, after: "
            "apt-get install iproute2 vde-switch vde-wirefilter"
        )
    (worker,) = commands("python", 1, "network")
    rows = []
    for hosts in (2, 4):
        for delay in (0, 2, 10):
            found = result_of(
                [[*_NAMESPACES, *commands("python", 1, "hosts", hosts, delay, *worker)[0]]], 300
            )
            link = Link(*found["link"])
            predicted, measured = (
                step_seconds(WORK._replace(compute=found["alone"]), link, hosts),
                found["step"],
            )
            times = (f"{1000 * seconds:.1f}" for seconds in (link.latency, predicted, measured))
            rows.append([hosts, f"{link.bandwidth / 1e6:.0f}", *times, f"{predicted / measured - 1:+.0%}"])
    header = ["hosts", "MB/s", "latency ms", "predicted ms", "measured ms", "error"]
    tables.show("The cost model against steps between network namespaces", header, rows)


def _median_seconds(action: Callable[[], object]) -> float:
    marks = [time.perf_counter()]
    for _ in range(40):
        action()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks))


def _measure_link() -> Link:
    """By ping-pong between two hosts, so that nothing in the model is fitted to the steps it predicts."""
    from mpi4py import MPI

    def one_way(size: int) -> float:
        message, world = bytearray(size), MPI.COMM_WORLD
        calls: Any = {0: (world.Send, world.Recv), 1: (world.Recv, world.Send)}.get(world.rank, ())
        return _median_seconds(lambda: [call(message, 1 - world.rank) for call in calls]) / 2

    latency = one_way(8)
    return Link(latency, _LARGE_MESSAGE / max(one_way(_LARGE_MESSAGE) - latency, 1e-6))


def _measure_step() -> float:
    weights = [torch.zeros(size // 4, requires_grad=True) for size in WORK.gradients]
    optimizers = [torch.optim.SGD([weight]) for weight in weights]

    def step() -> None:
        for weight, optimizer in zip(weights, optimizers, strict=True):
            time.sleep(WORK.compute / len(weights))
            weight.grad = torch.rand_like(weight)
            optimizer.step()

    return _median_seconds(step)


@hvdrl.distribute(tracking=False)
def main() -> None:
    link = _measure_link()
    hvdrl.barrier()
    measured = {"link": link, "alone": hvdrl.main_only(_measure_step)(), "step": _measure_step()}
    if hvdrl.is_main():
        report(measured)


if __name__ == "__main__":
    main()
