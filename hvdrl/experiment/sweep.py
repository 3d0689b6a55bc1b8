"""Runs a sweep's trials on its seats, and says how each has ended."""

import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvdrl.experiment import grid
from hvdrl.experiment.folder import PlannedTrial
from hvdrl.experiment.seats import Seat
from hvdrl.experiment.trials import Running

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_FIRST, _AT_ONCE = 3, 120  # So many trials that fail alike, each within so many seconds, end the sweep.


class Failed(NamedTuple):
    """A trial that has ended badly."""

    folder: PlannedTrial
    error: str
    tail: str
    seconds: float


class Sweep:
    """`run` returns once all trials have ended, or a signal has stopped them, or the first have failed alike."""

    def __init__(
        self,
        trials: Sequence[PlannedTrial],
        version: str,
        start: Callable[[PlannedTrial, Seat], Running],
        grace: float,
    ) -> None:
        self.failed: list[Failed] = []
        self.received: list[int] = []
        self.overwritten = Counter[str]()
        """How many trials have written each file outside their folders."""
        self.hopeless = False
        self._waiting = deque(trial for trial in trials if trial.version is None)
        self.total, self.finished = len(trials), len(trials) - len(self._waiting)
        self._version, self._start, self._grace = version, start, grace
        self._running: list[Running] = []
        self._durations: list[float] = []
        self._status = ""

    def run(self, seats: Sequence[Seat]) -> None:
        free = deque(seats)
        before = {
            number: signal.signal(number, lambda number, frame: self.received.append(number))
            for number in _SIGNALS
            if signal.getsignal(number) is not signal.SIG_IGN
        }
        try:
            while (self._waiting or self._running) and not (self.received or self.hopeless):
                while self._waiting and free and not self.received:
                    self._running.append(self._start(self._waiting.popleft(), free.popleft()))
                self._show_status(len(seats))
                time.sleep(0.05)
                free += self._collect(stopping=bool(self.received))
        finally:
            self._stop()
            for number, handler in before.items():
                signal.signal(number, handler)

    def _collect(self, stopping: bool) -> list[Seat]:
        ended = [trial for trial in self._running if trial.process.poll() is not None]
        for trial in ended:
            self._running.remove(trial)
            seconds = time.monotonic() - trial.began
            if trial.process.returncode == 0:
                trial.folder.finish(self._version)
                self.finished += 1
                self._durations.append(seconds)
                self._say(trial, f"finished in {_duration(seconds)}")
            elif not stopping:
                self.failed.append(Failed(trial.folder, trial.error(), trial.tail(), seconds))
                self._say(trial, f"FAILED: {self.failed[-1].error}")
                self.hopeless = self.hopeless or self._all_fail_alike()
            self.overwritten.update(trial.close())
        return [trial.seat for trial in ended]

    def _all_fail_alike(self) -> bool:
        """Unless they share a setting that other trials change, which may be the cause."""
        failed = self.failed
        if self.finished or len(failed) < min(_FIRST, self.total) or len({each.error for each in failed}) > 1:
            return False
        shared = set.intersection(*(set(each.folder.point.items()) for each in failed))
        others = [trial.point for trial in (*self._waiting, *(each.folder for each in self._running))]
        return max(each.seconds for each in failed) < _AT_ONCE and not any(
            point[name] != value for name, value in shared if name != grid.SEED for point in others
        )

    def _stop(self) -> None:
        """The first signal lets the trials save. A second, or the end of the grace, does not."""
        if self._running and self.received:
            self._print(
                f"Stopping {len(self._running)} trial(s), which may save first. Press Ctrl-C again not to wait."
            )
        heard, deadline = len(self.received), time.monotonic() + self._grace
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGKILL):
            for trial in self._running:
                trial.process.send_signal(number)
            while self._running and time.monotonic() < deadline and len(self.received) == heard:
                time.sleep(0.05)
                self._collect(stopping=True)
            heard, deadline = len(self.received), time.monotonic() + 20
        self._print(None)

    def _say(self, trial: Running, how: str) -> None:
        self._print(f"[{self.finished + len(self.failed)}/{self.total}] {trial.folder.label} {how}")

    def _print(self, line: str | None) -> None:
        text = "\r\x1b[K" * bool(self._status) + (f"{line}\n" if line else "")
        self._status = ""
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except OSError:  # The terminal has gone, and the trials are to save all the same.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115

    def _show_status(self, seats: int) -> None:
        status = f"{self.finished} of {self.total} finished, {len(self._running)} running"
        status += f", {len(self.failed)} failed" * bool(self.failed)
        if self._durations:
            each = sum(self._durations) / len(self._durations)
            left = sum(max(each - (time.monotonic() - trial.began), 0) for trial in self._running)
            status += f", about {_duration((left + each * len(self._waiting)) / seats)} left"
        if status != self._status and sys.stderr.isatty():
            print(f"\r\x1b[K{status}", end="", file=sys.stderr, flush=True)
            self._status = status


def _duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds > 7200
        else f"{seconds / 60:.0f} min"
        if seconds > 180
        else f"{seconds:.0f} s"
    )
