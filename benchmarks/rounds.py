"""Times several launches in short alternating rounds, so that a machine's drift hits all alike.

Every launch stays alive throughout. While one takes its round, the others' ranks are stopped.
"""

import os
import resource
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Connection
from typing import NamedTuple

import psutil
import torch

from hvdrl.benchmarks.launches import Launch, launched

_SOCKET = "rounds.socket"
_PATIENCE = 600


class Entry(NamedTuple):
    """One way to run the workload."""

    commands: Sequence[Sequence[str]]
    ranks: int
    env: Mapping[str, str]


class Round(NamedTuple):
    """One rank's seconds and bytes per step."""

    total: float
    sampling: float
    communicating: float
    waiting: float
    sent: float
    """By all processes, over the loopback interface."""
    peak: float = 0
    """Not per step: the most memory that it has held so far, on its GPU if it uses one."""


class Stopwatch:
    """A worker's end. The training loop calls `sampled` once it has a batch, and `stepped` after the step."""

    def __init__(self, settling: int = 3) -> None:
        """A round's first steps are not timed, since ranks wake at different times and with cold caches."""
        self._settling = settling
        self._driver = Client(_SOCKET)
        self._driver.send(os.getpid())
        self._left = self._steps = 0
        self._sampling = self._last = 0.0
        self._start = self._totals()

    def sampled(self) -> None:
        self._sampling += time.perf_counter() - self._last

    def stepped(self) -> bool:
        """Returns False when the driver wants no more of this workload."""
        self._left -= 1
        if self._left == self._steps > 0:
            self._start = self._totals()
        elif self._left <= 0:
            spent = (now - then for now, then in zip(self._totals(), self._start, strict=True))
            self._driver.send(Round(*(part / max(self._steps, 1) for part in spent))._replace(peak=_peak()))
            self._steps = self._driver.recv()
            self._left = self._steps and self._steps + self._settling
            self._start = self._totals()
        self._last = time.perf_counter()
        return self._steps > 0

    def _totals(self) -> Round:
        from hvdrl.job import open_jobs

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        job = open_jobs.current()
        together = (job.group.seconds_summing, job.group.seconds_waiting) if job else (0.0, 0.0)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return Round(time.perf_counter(), self._sampling, *together, sent)


def _peak() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Contender:
    def __init__(self, launch: Launch, ranks: int, listener: socket.socket) -> None:
        self._launch = launch
        self._workers: list[Connection] = []
        deadline = time.monotonic() + _PATIENCE
        while len(self._workers) < ranks:
            try:
                self._workers.append(Connection(listener.accept()[0].detach()))
            except TimeoutError:
                self._require_alive(deadline)
        self._processes = [psutil.Process(pid) for pid in self._receive()]

    def wait_until_ready(self) -> None:
        self._receive()
        for process in self._processes:
            process.suspend()

    def take_round(self, steps: int) -> list[Round]:
        self.release(steps)
        rounds = self._receive()
        for process in self._processes:
            process.suspend()
        return rounds

    def release(self, steps: int) -> None:
        for process, worker in zip(self._processes, self._workers, strict=True):
            process.resume()
            worker.send(steps)

    def _receive(self) -> list:
        deadline = time.monotonic() + _PATIENCE
        for worker in self._workers:
            while not worker.poll(1):
                self._require_alive(deadline)
        try:
            return [worker.recv() for worker in self._workers]
        except EOFError:
            raise self._launch.failure("ended early") from None

    def _require_alive(self, deadline: float) -> None:
        self._launch.require_healthy()
        if time.monotonic() > deadline:
            raise self._launch.failure(f"was silent for {_PATIENCE} s")


@contextmanager
def started(entries: Mapping[str, Entry]) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        waiting = {}
        for name, entry in entries.items():
            launch = stack.enter_context(launched(entry.commands, entry.env))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(launch.folder / _SOCKET))
            listener.listen(entry.ranks)
            listener.settimeout(1)
            waiting[name] = launch, entry.ranks, listener
        yield {name: Contender(*parts) for name, parts in waiting.items()}
        for launch, *_ in waiting.values():
            launch.wait(_PATIENCE)


def alternate(contenders: Mapping[str, Contender], rounds: int, steps: int) -> dict[str, list[list[Round]]]:
    """The workers' next workload: for each contender, each round, each rank."""
    for contender in contenders.values():
        contender.wait_until_ready()
    for contender in contenders.values():
        contender.take_round(steps)
    for _ in range(20):  # MLflow's writer may still be starting.
        if psutil.cpu_percent(0.5) < 20:
            break
    results: dict[str, list[list[Round]]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name].take_round(steps))
    for contender in contenders.values():
        contender.release(0)
    return results
