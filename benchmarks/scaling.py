"""SAC on 1, 2, 4 ... ranks, on each transport, beside DDP and beside processes that never communicate."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, visible_gpus
from hvdrl.benchmarks.rounds import Entry, alternate, started
from hvdrl.benchmarks.speed import ALONE, APART, DDP, Results, rates, threads


class Workload(NamedTuple):
    title: str
    worker: str
    arguments: tuple[str, ...]
    steps: int
    captured: bool


EAGER = Workload("d3rlpy's SAC, eager", "d3rlpy_fit", ("SAC",), 20, False)
CAPTURED = (
    Workload("A plain SAC, each update one CUDA graph", "captured_sac", (), 100, True),
    Workload("d3rlpy's SAC with compile_graph=True", "d3rlpy_fit", ("SAC-compiled",), 40, True),
)


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    """`ranks` matters only if it is more than the machine has GPUs or cores, which the ranks then share."""
    gpus = torch.cuda.device_count()
    for workload in (EAGER, *CAPTURED) if gpus else (EAGER,):
        for count in rank_counts(max(ranks, gpus or len(os.sched_getaffinity(0)))):
            with started(_entries(workload, count, gpus)) as contenders:
                results = alternate(contenders, rounds, workload.steps)
            _show(f"{workload.title}: {count} ranks {_where(count, gpus)}, {rounds} rounds", results)


def rank_counts(most: int) -> list[int]:
    """One process is part of every comparison."""
    return sorted({2**power for power in range(1, most.bit_length())} | {most})


def _where(ranks: int, gpus: int) -> str:
    if not gpus:
        return "on CPUs"
    name = torch.cuda.get_device_name()
    return f"on {ranks} x {name}" if ranks <= gpus else f"that take turns on {gpus} x {name}"


def _entries(workload: Workload, ranks: int, gpus: int) -> dict[str, Entry]:
    def entry(launcher: str, how: str, count: int, env: Mapping[str, str]) -> Entry:
        lines = commands(launcher, count, workload.worker, how, *workload.arguments)
        return Entry(lines, count, {**visible_gpus(), **env})

    eager = ("horovod", "nccl", "host") if gpus else ("auto", "horovod", "nccl")
    entries = {
        f"hvdrl, {name}": entry(
            "horovodrun", "hvdrl", ranks, {"HVDRL_TRANSPORT": name, "HVDRL_SHARE_GPUS": "1"}
        )
        for name in (("auto",) if workload.captured else eager)
    }
    if not workload.captured:
        entries[DDP] = entry("torchrun", "ddp", ranks, threads(ranks))
    entries[APART] = entry("torchrun", "plain", ranks, threads(ranks))
    entries[ALONE] = entry("python", "plain", 1, {})
    return entries


def _show(title: str, results: Results) -> None:
    samples = {name: rates(rounds) * len(rounds[0]) for name, rounds in results.items()}
    others = [name for name in (ALONE, DDP, APART) if name in results]
    rows = []
    for name, rounds in results.items():
        _, _, communicating, waiting, *_ = 1000 * np.median(np.mean(np.array(rounds), axis=1), axis=0)
        ratios = ["" if name == other else tables.spread(samples[name] / samples[other]) for other in others]
        inside = f"{communicating:.2f} + {waiting:.2f}" if waiting else ""
        rows.append([name, f"{np.median(rates(rounds)):.1f}", *ratios, inside])
    against = [f"samples/s against {name}" for name in others]
    tables.show(title, ["", "steps/s", *against, "ms in sums + headers"], rows)
