"""A thread on every rank that answers for it while its own code is busy, stuck or gone."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from hvdrl.base.credentials import without_credentials
from hvdrl.base.frames import package_of
from hvdrl.comm import elastic
from hvdrl.comm.transfers import Transfers
from hvdrl.comm.transports import Rows, Transport, exchange, share
from hvdrl.errors import Failure, RankFailedError, SyncError
from hvdrl.host import exits
from hvdrl.host.placement import Placement

_BEAT = 0.5
_PATIENCE = 5.0  # After this long with no beat, some rank's watchdog is not running either.
_SILENT = "Another rank does not answer: it is stopped, cut off, or in a call that holds the GIL."
_REQUESTS, _ASKING, _LEAVING, _ABORTING, _DEBUGGING = range(5)


class Watchdog:
    """The ranks' watchdogs exchange a row twice a second, on a channel of their own."""

    def __init__(self, place: Placement, channel: Transport) -> None:
        self.requests = 0
        """How many headers this rank has sent. A rank with fewer than another is late."""
        self.warn_after = 30.0
        self.timeout: float | None = None
        self.on_abort: Callable[[Failure], None] = lambda failure: None
        """Called in the thread when a rank is about to abort the job, which waits for it."""
        self.in_collective: Callable[[], bool] = lambda: False
        self.transfers = Transfers()
        self.advice = ""
        """What to try when a transfer does not end."""
        self.debugging = False
        """Whether this rank is at a debugger's prompt, for which the others wait without a limit or a word."""
        self._excused = -math.inf
        self._stall_reported = (0, 0.0)  # The transfer that was last reported, and at what wait.
        self._rank = place.rank
        self._channel = channel
        self._rows: Rows = []
        self._wake = threading.Event()
        self._asking = False
        self._late: str | None = None
        self._reported = (0, 0.0)  # The request that was last reported, and at what wait.
        self._leaving = False
        self._stuck = (0, 0.0)  # The request that was open when beats stopped, and since when.
        self._warn_at = self._polled = 0.0
        self._failure: Failure | None = None
        self._heard = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hvdrl-watchdog", daemon=True)
        self._thread.start()

    def still_waiting(self, waited: float, what: str) -> None:
        """Called while a header is outstanding: reports a long wait, and ends a hopeless one."""
        self._polled = time.monotonic()
        waited = min(waited, self._polled - self._excused)
        for rank, row in enumerate(self._rows):
            if row[_LEAVING] and row[_REQUESTS] < self.requests:
                raise RankFailedError({rank: Failure(f"it exited while rank {self._rank} wanted to {what}")})
        if self.timeout is not None and waited > self.timeout and (late := self._ask()):
            raise SyncError(
                f"Rank {self._rank} has waited {waited:.0f} s to {what}, and timeout={self.timeout:g}. {late}\n"
                "If that work is healthy, raise the timeout or leave it unset."
            )
        request, at = self._reported
        if waited > (2 * at if request == self.requests else self.warn_after):
            self._reported = (self.requests, waited)
            late = self._ask()
            waiting = [rank for rank, row in enumerate(self._rows) if row[_REQUESTS] >= self.requests]
            if late and self._rank <= min(waiting, default=self._rank):
                text = f"hvdrl: rank {self._rank} has waited {waited:.0f} s to {what}. {late}"
                print(text, file=sys.__stderr__, flush=True)

    def leave(self, seconds: float | None) -> bool:
        """Say that this process is exiting. Returns whether all ranks said so in time."""
        self._leaving = True
        self._wake.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def warn_of_abort(self, failure: Failure, seconds: float) -> None:
        """Give the other ranks at most that long to record the failure."""
        if self._failure is None:
            self._failure = failure
            self._wake.set()
            self._heard.wait(seconds)

    def _ask(self) -> str:
        """Where the late ranks are; empty if they have arrived meanwhile."""
        self._late = None
        self._asking = True
        self._wake.set()
        deadline = time.monotonic() + _PATIENCE
        while self._late is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._late is None:
            return _SILENT
        return self._late

    def _run(self) -> None:
        told = fatal = False
        while True:
            row = [self.requests, self._asking, self._leaving, self._failure is not None, self.debugging]
            rows = self._rows = exchange(self._channel, row, self._miss_a_beat)
            if any(row[_DEBUGGING] for row in rows):
                self._excused = time.monotonic() + _BEAT
            if told:
                self._heard.set()
                if fatal:
                    _end_job()
            if all(row[_LEAVING] for row in rows):
                self._heard.set()
                return
            if any(row[_ASKING] for row in rows):
                self._answer(rows)
            if not told and any(row[_ABORTING] for row in rows):
                failures = dict(enumerate(share(self._channel, self._failure)))
                cause = RankFailedError({k: v for k, v in failures.items() if v}).cause
                elastic.give_up(cause.exit_code)
                self.on_abort(cause)
                told = True
                continue
            if self._failure is None and (failure := self._report_stall()):
                self._failure, fatal = failure, True
                continue
            if not self._leaving:
                self._wake.wait(_BEAT)
                self._wake.clear()

    def _report_stall(self) -> Failure | None:
        """Every rank answers, and yet a transfer does not end. Returns a failure once `timeout` has passed."""
        stall = self.transfers.stall()
        if stall is None:
            return None
        number, at = self._stall_reported
        fatal = self.timeout is not None and stall.seconds > self.timeout
        if not fatal and stall.seconds <= (2 * at if number == stall.number else self.warn_after):
            return None
        self._stall_reported = (stall.number, stall.seconds)
        ending = f", and timeout={self.timeout:g}" if fatal else ""
        cause = "its GPU has not finished the sum" if stall.on_gpu else "the transfer has not ended"
        text = (
            f"Rank {self._rank} has waited {stall.seconds:.0f} s to {stall.what}{ending}. "
            f"All ranks have begun it, but {cause}. {self.advice}"
        ).rstrip()
        _show_with_stack(text)
        return Failure(text) if fatal else None

    def _miss_a_beat(self, waited: float) -> None:
        """The script's thread cannot watch the clock inside a transfer, or while it exits."""
        time.sleep(0.02)
        now = time.monotonic()
        in_transfer = self.in_collective() or (waited > _BEAT and self.transfers.stall() is not None)
        blocked = self._leaving or (in_transfer and now - self._polled > 2 * _PATIENCE)
        if waited < _BEAT or not blocked or self._failure or self._stuck[0] != self.requests:
            self._stuck, self._warn_at = (self.requests, now), self.warn_after
            return
        stuck = now - self._stuck[1]
        fatal = self.timeout is not None and stuck > self.timeout
        if fatal or stuck > self._warn_at:
            self._warn_at *= 2
            ending = f", and timeout={self.timeout:g}" if fatal else ""
            text = f"Rank {self._rank} has waited {stuck:.0f} s{ending}. {_SILENT}"
            _show_with_stack(text)
            if fatal:
                self.on_abort(Failure(text))
                _end_job()

    def _answer(self, rows: Rows) -> None:
        late = self.requests < max(row[_REQUESTS] for row in rows)
        stacks = share(self._channel, _main_stack() if late else None)
        self._asking = False
        self._late = "\n".join(f"Rank {rank} is at:\n{stack}" for rank, stack in enumerate(stacks) if stack)


def _end_job() -> NoReturn:
    exits.tell_supervisor()
    exits.now(1)


def _show_with_stack(text: str) -> None:
    print(f"hvdrl: {text} This rank is at:\n{_main_stack()}", file=sys.__stderr__, flush=True)


def _main_stack() -> str:
    """Without hvdrl's own frames, which would crowd out the script's."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [pair for pair in traceback.walk_stack(frame) if package_of(pair[0]) != "hvdrl"] if frame else []
    return without_credentials(
        "".join(traceback.StackSummary.extract(reversed(frames[:8])).format()).rstrip()
    )
