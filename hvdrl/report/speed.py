"""Throughput, where the time went, and each rank's load, as metrics of the run."""

from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter, process_time
from typing import NamedTuple

import psutil
import torch

from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.report.run import Run


class Totals(NamedTuple):
    """One rank's clocks and its count of samples."""

    clock: float
    samples: int
    waiting: float
    communicating: float
    cpu: float
    updates: int


@dataclass
class Spent:
    """From the job's first step to the latest report, over all ranks."""

    seconds: float = 0.0
    updates: int = 0
    samples: int = 0
    communicating: float = 0.0
    waiting: dict[int, float] = field(default_factory=lambda: defaultdict(float))


class Speed:
    """Reports what has changed in the ranks' totals since the last time."""

    def __init__(self, group: Group, run: Run, state: JobState) -> None:
        self.spent = Spent()
        self._group = group
        self._run = run
        self._state = state
        self._last = self._totals()
        self._step = 0

    def start(self) -> None:
        """Set-up is not training, so the clock starts at the first step. One process hears of that after it."""
        now = self._totals()
        self._last = now._replace(samples=0, updates=now.updates - (self._state.size == 1))

    def report(self) -> None:
        """A collective. The figures cover the time since the last report."""
        step = self._state.steps
        if not self._group.any("report the speed", step != self._step):
            return
        now = self._totals()
        own = Totals(*(a - b for a, b in zip(now, self._last, strict=True)))  # type: ignore[arg-type]
        self._last, self._step = now, step
        reports = self._group.gather("report the speed", (own, _load(own)))
        ranks = {rank: totals for rank, (totals, _) in reports.items()}
        new = sum(totals.samples for totals in ranks.values())
        self.spent.seconds += own.clock
        self.spent.updates += own.updates
        self.spent.samples += new
        for rank, totals in ranks.items():
            self.spent.communicating += totals.communicating
            self.spent.waiting[rank] += totals.waiting
        training = self._run.training
        training.samples_seen += new
        seconds = sum(totals.clock for totals in ranks.values())
        figures: dict[str, float] = {
            "communication_share": sum(totals.communicating for totals in ranks.values()) / seconds,
            "waiting_share": sum(totals.waiting for totals in ranks.values()) / seconds,
            # The others wait for it, so it waits least.
            "slowest_rank": min(ranks, key=lambda rank: ranks[rank].waiting),
        }
        if training.samples_seen:
            figures["samples_seen"] = training.samples_seen
        if new:
            figures["samples_per_second"] = new / own.clock
        loads = {f"rank{rank}": load for rank, (_, load) in reports.items()}
        self._run.own_metrics({"hvdrl": figures, "system": loads})

    def _totals(self) -> Totals:
        group, state = self._group, self._state
        return Totals(
            perf_counter(),
            state.samples,
            group.seconds_waiting,
            group.seconds_summing,
            process_time(),
            state.turns,
        )


def _load(spent: Totals) -> dict[str, float]:
    load = {
        "cpu_percent": 100 * spent.cpu / spent.clock,
        "memory_mb": psutil.Process().memory_info().rss / 1e6,
    }
    if torch.cuda.is_initialized():
        load["gpu_memory_mb"] = torch.cuda.memory_reserved() / 1e6
    return load
