"""Large models beside a tuned DDP, on one host and over a slow link."""

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from hvdrl.benchmarks import tables
from hvdrl.benchmarks.cost_model import Link, Workload, step_seconds
from hvdrl.benchmarks.large_models import MODELS
from hvdrl.benchmarks.launches import commands, visible_gpus
from hvdrl.benchmarks.rounds import Entry, Round, alternate, started
from hvdrl.benchmarks.speed import APART, OURS, rates, threads
from hvdrl.errors import HvdrlError

_BUCKETS = (2, 8, 25)  # MB. The last is DDP's default.
_BITS_PER_SECOND = 2e9
_SHAPING = f"tc qdisc add dev lo root tbf rate {_BITS_PER_SECOND:.0f}bit burst 1mb latency 100ms"
_BEHIND_A_LINK = [
    *("unshare", "--map-root-user", "--net", "sh", "-c"),
    f'ip link set lo up && {_SHAPING} && exec "$@"',
    "link",
]
# What hvdrl's CPU ranks tell glibc. A user of DDP could set these too.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
# Without these, ranks on one host would use shared memory. Open MPI 5 calls that `sm`.
_OVER_TCP = {
    "OMPI_MCA_btl_vader_exclusivity": "0",
    "OMPI_MCA_btl_sm_exclusivity": "0",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    can_shape = shutil.which("unshare") and not subprocess.run([*_BEHIND_A_LINK, "true"]).returncode
    for slow in (False, True):
        if slow and not can_shape:
            raise HvdrlError(
                "The slow link is a network namespace, which needs unshare, and iproute2's ip and tc on the PATH. "
                "Install those, and run as root if this system gives users no namespaces."
            )
        for name in MODELS:
            compare(name, slow, ranks, rounds)


def compare(name: str, slow: bool, ranks: int, rounds: int) -> None:
    steps = 20 if torch.cuda.is_available() else 3
    size = sum(param.nbytes for param in MODELS[name]()[0].parameters())
    with started(_entries(name, slow, ranks)) as contenders:
        results = alternate(contenders, rounds, steps)
    sent = {label: np.median([own[0].sent for own in found]) for label, found in results.items()}
    if slow and any(sent[label] < size for label in results if label != APART):
        raise HvdrlError(
            f"The gradients have bypassed the slow link, which carried these bytes a step: {sent}"
        )
    where = "over 2 Gb/s" if slow else "on one host"
    _show(f"The {name} model, {size / 1e6:.0f} MB, {ranks} ranks {where}, {rounds} rounds", results, sent)
    if slow:  # All ranks share the one link.
        work = Workload(1 / np.median(rates(results[APART])), [size])
        predicted = step_seconds(work, Link(0, _BITS_PER_SECOND / 8 / ranks), ranks)
        print(f"\nThe cost model predicts {1000 * predicted:.0f} ms for hvdrl.")


def _entries(name: str, slow: bool, ranks: int) -> dict[str, Entry]:
    def entry(launcher: str, env: Mapping[str, str], *arguments: object) -> Entry:
        (line,) = commands(launcher, ranks, "large_models", name, *arguments)
        env = {**visible_gpus(), **env, **(_OVER_TCP if slow else {})}
        return Entry([[*_BEHIND_A_LINK, *line] if slow else line], ranks, env)

    tuned = threads(ranks) | _KEEPING_MEMORY
    return {
        OURS: entry("horovodrun", {"HVDRL_SHARE_GPUS": "1"}, "hvdrl"),
        **{f"DDP, {size} MB": entry("torchrun", tuned, "ddp", size) for size in _BUCKETS},
        APART: entry("torchrun", tuned, "plain"),
    }


def _show(title: str, results: Mapping[str, Sequence[Sequence[Round]]], sent: Mapping[str, float]) -> None:
    rows = [
        [
            label,
            f"{1000 / np.median(rates(rounds)):.0f}",
            "" if label == OURS else tables.spread(rates(results[OURS]) / rates(rounds)),
            f"{np.median([max(own.peak for own in ranks) for ranks in rounds]) / 1e6:.0f}",
            f"{sent[label] / 1e6:.0f}",
        ]
        for label, rounds in results.items()
    ]
    tables.show(
        title, ["", "ms a step", "hvdrl's speed against it", "peak MB", "MB a step on loopback"], rows
    )
