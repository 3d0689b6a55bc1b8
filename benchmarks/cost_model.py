"""The time of a training step on N ranks, and what it projects for GPU clusters."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdrl.benchmarks import tables
from hvdrl.sync.buffer import BUCKET, LARGE

_BACKWARD = 0.5  # The share of a step that its backward pass takes.


class Link(NamedTuple):
    latency: float
    """Seconds for a small message, one way."""
    bandwidth: float
    """Bytes per second, for each rank."""
    fixed: float = 0.0
    """Seconds that each reduction costs on any network."""


class Workload(NamedTuple):
    compute: float
    """Seconds per training step, on one rank."""
    gradients: Sequence[int]
    """Bytes, for each optimizer."""
    jitter: float = 0.0
    """The standard deviation of `compute` between ranks, as a share of it."""


def step_seconds(work: Workload, link: Link, ranks: int) -> float:
    """Each optimizer costs a header (one tree) and a sum (a tree each way). All wait for the slowest rank.

    Large gradients travel during the backward pass, but for their last bucket.
    """
    depth = math.ceil(math.log2(ranks))
    slowest = work.compute * (1 + work.jitter * math.sqrt(2 * math.log(ranks)))
    messages = len(work.gradients) * (link.fixed + 3 * depth * link.latency)
    per_byte = 2 * (ranks - 1) / ranks / link.bandwidth
    early = sum(size - BUCKET for size in work.gradients if size >= LARGE)
    return (
        slowest + messages + per_byte * sum(work.gradients) - min(per_byte * early, _BACKWARD * work.compute)
    )


# All of these are assumptions. The fixed millisecond is Horovod's cycle.
_WORKLOADS = {
    "SAC, 0.2 M weights, 5 ms": Workload(0.005, [570_000, 290_000, 4], 0.03),
    "CQL, 0.2 M weights, 25 ms": Workload(0.025, [570_000, 290_000, 4, 4], 0.03),
    "pixels, 50 M weights, 200 ms": Workload(0.2, [200_000_000], 0.03),
}
_LINKS = {"100 Gb/s, 5 µs": Link(5e-6, 12.5e9, 1e-3), "10 Gb/s, 50 µs": Link(50e-6, 1.25e9, 1e-3)}
_SIZES = (4, 8, 32, 128, 512)


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    rows = [
        [name, network, *(f"{work.compute / step_seconds(work, link, n):.0%}" for n in _SIZES)]
        for name, work in _WORKLOADS.items()
        for network, link in _LINKS.items()
    ]
    header = ["step on one GPU", "network per GPU", *(f"{n} GPUs" for n in _SIZES)]
    tables.show("Projected efficiency. None of it is measured.", header, rows)
