"""Keeps ranks in step: each collective starts with a header that says what the rank asks for."""

import enum
import functools
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch

from hvdrl.base.frames import call_site
from hvdrl.comm.group import Group
from hvdrl.comm.lanes import Lane
from hvdrl.comm.transports import Finish, Poll, Rows, SumTransport, Transport, share
from hvdrl.comm.watchdog import Watchdog
from hvdrl.errors import Failure, RankFailedError, SyncError
from hvdrl.host import cuda
from hvdrl.host.placement import Placement

T = TypeVar("T")


class Ask(enum.IntEnum):
    """What a rank asks for in its header."""

    SUM = enum.auto()
    NOTES = enum.auto()
    GATHER = enum.auto()
    BROADCAST = enum.auto()
    FINISHED = enum.auto()
    FAILED = enum.auto()
    MEET = enum.auto()
    CONNECT = enum.auto()
    OFFER = enum.auto()


# The header's words. AMOUNT is a count of bytes or, for a sum, whether this rank needs it done.
ASK, WHAT, EVERYONE, AMOUNT, FLAG, NOTES = range(6)
NO_NOTES = (0, 0, 0)
_UNPROFILED = nullcontext()


class Summed(NamedTuple):
    """Whether any rank needed the sum, so that it was done, and the ranks' notes."""

    done: bool
    notes: Rows
    """What each active rank wrote in the header's three free words."""


@functools.lru_cache(maxsize=1024)
def digest(text: str) -> int:
    """A number that stands for the text in a header."""
    return zlib.crc32(text.encode(errors="replace"))


def _is_patient(row: Sequence[int]) -> bool:
    return row[ASK] == Ask.MEET and bool(row[NOTES])


def _profiled(name: str) -> AbstractContextManager[object]:
    """A range for `torch.profiler`. One costs microseconds even when nothing records it, hence the test."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _UNPROFILED


class Lockstep(Group):
    """The group of all ranks. Ranks that ask for different things raise, and none of them hangs."""

    def __init__(self, place: Placement, control: Transport, watchdog: Watchdog) -> None:
        self.rank, self.size = place.rank, place.size
        self.active = list(range(self.size))
        self.control = control
        self.route: Callable[[torch.Tensor, bool], SumTransport] = lambda tensor, captured: control
        self.open_lane: Callable[[list[torch.Tensor]], Lane | None] = lambda wires: None
        """All ranks call it together. It gives None where the route has no lanes."""
        self.connect_for_captures: Callable[[], None] | None = None
        """What all ranks have to do together before a CUDA graph can hold a sum. None once that is done."""
        self.no_capture = ""
        """Why a CUDA graph cannot hold a sum. Empty if it can."""
        self.uneven_sums = 0
        self.failure: RankFailedError | None = None
        """Set once another rank has failed. Every call raises it until the job has ended."""
        self.raises_flag: Callable[[], bool] = bool
        """Asked for each header, which so tells the other ranks one bit at no cost."""
        self.while_waiting: Callable[[], object] = int
        self._rows: Rows = []
        self._asides = 0
        self._watchdog = watchdog
        self._busy = threading.Lock()
        watchdog.in_collective = self._busy.locked
        self._generation = 0  # In each sum's name, so that one abandoned at a mismatch is never matched.

    @property
    def mid_collective(self) -> bool:
        """Whether a collective was left half done, after which the ranks cannot meet again."""
        return self._busy.locked()

    def rounds(self) -> int:
        """How many headers the ranks have exchanged at one and the same point of their code."""
        return self._watchdog.requests - self._asides

    def has_flags(self) -> bool:
        """Whether an active rank raised its flag in the latest header."""
        return any(self._rows[rank][FLAG] for rank in self.active)

    def gather(self, what: str, value: T, everyone: bool = False) -> dict[int, T]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        rows = self._meet(Ask.GATHER, what, everyone, len(data))
        parts = self.control.gather_bytes(data, [row[AMOUNT] for row in rows])
        self._leave()
        return {rank: value if rank == self.rank else pickle.loads(parts[rank]) for rank in self.active}

    def broadcast(self, what: str, value: Any, everyone: bool = False) -> Any:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.leads else b""
        rows = self._meet(Ask.BROADCAST, what, everyone, len(data))
        received = self._receive_broadcast(rows, data)
        self._leave()
        return value if data else pickle.loads(received)

    def sum(
        self,
        what: str,
        load: Callable[[], list[torch.Tensor]],
        needed: bool,
        notes: Sequence[int] = NO_NOTES,
        captured: bool = False,
    ) -> Summed:
        """Sum the tensors that `load` gives in place over the active ranks, if any says that it is needed.

        A sum that a CUDA graph captures is fixed for its replays, so it needs every rank.
        """
        tensors = load() if needed else []
        self._enter()
        # Started before the header is in, so that Horovod carries both in one cycle.
        pending = self._start_sums(digest(what), tensors, captured) if needed else []
        rows = self._exchange(Ask.SUM, what, captured, needed, notes)
        done = any(row[AMOUNT] for row in rows)
        if done:
            tensors = tensors if needed else load()
            if len(self.active) < self.size:
                self.uneven_sums += 1
                share(
                    self.control, [(tensor.numel(), tensor.dtype, tensor.device.type) for tensor in tensors]
                )
            self._finish_sums(pending or self._start_sums(digest(what), tensors, captured))
            if not captured:
                self.watch_queued(what, tensors)
        self._leave()
        return Summed(done, [rows[rank][NOTES:] for rank in self.active])

    def any(self, what: str, flag: object, everyone: bool = False) -> bool:
        return any(row[0] for row in self.exchange_notes(what, (int(bool(flag)), 0, 0), everyone))

    def exchange_notes(
        self, what: str, notes: Sequence[int], everyone: bool = True, addend: torch.Tensor | None = None
    ) -> Rows:
        """A header alone, which returns each active rank's notes.

        If all ranks' notes are equal, `addend` is also summed in place. So they should describe its form.
        """
        with self.transferring(what, notes, everyone) as found:
            if addend is not None and found.count(found[0]) == self.size:
                self._finish_sums(self._start_sums(digest(f"{what} {notes}"), [addend]))
                self.watch_queued(what, [addend])
        return found

    @contextmanager
    def transferring(self, what: str, notes: Sequence[int], everyone: bool = False) -> Iterator[Rows]:
        """A header, whose notes tell the block which sums to wait for. Ranks that stand by add nothing to those."""
        self._enter()
        rows = self._exchange(Ask.NOTES, what, everyone, 0, notes)
        yield [rows[rank][NOTES:] for rank in self.active]
        self._leave()

    def offer(self, what: str, notes: Sequence[int]) -> Rows:
        """Returns the active ranks' notes if the next thing that each does is to offer too, and else none.

        So a rank may call it alone. It then waits for the others' next collective, which goes on as if it had not.
        """
        self._enter()
        rows = self._exchange(Ask.OFFER, what, False, 0, notes)
        self._leave()
        active = [row for row in rows if row[ASK] != Ask.FINISHED and not _is_patient(row)]
        return [row[NOTES:] for row in active] if all(row[ASK] == Ask.OFFER for row in active) else []

    def all_offer(self, what: str, detail: str = "") -> bool:
        """Whether every rank has come to this offer, with the same `detail`."""
        rows = self.offer(what, (0, digest(detail), digest(what)))
        return len(rows) == self.size and len(set(map(tuple, rows))) == 1

    def prepare_capture(self) -> None:
        """NCCL connects at its first sum, which may deadlock inside a capture.

        One rank may capture alone, so the others join in at their next header, whatever that is for.
        """
        if self.connect_for_captures and not self.no_capture:
            self._meet(Ask.CONNECT, "prepare for CUDA graphs", False, 0)
            self._leave()

    def watch_queued(self, what: str, tensors: list[torch.Tensor]) -> None:
        """The host goes on while a GPU sums these, so the watchdog has to see whether that ends."""
        for tensor in filter(cuda.is_queued, tensors):
            self._watchdog.transfers.queue(what, cuda.marker(tensor.device))
            break

    def meet(self, what: str, patient: bool) -> bool:
        """Wait until the active ranks are all here. Returns whether any has had to stand by.

        A `patient` rank stands by while others go on with other collectives. For any other, that is a mismatch.
        """
        stood_by = False
        while True:
            self._enter()
            rows = self._exchange(Ask.MEET, what, False, 0, (int(patient), int(stood_by), 0))
            if self.rank in self.active:
                self._leave()
                return any(rows[rank][NOTES + 1] for rank in self.active)
            self._stand_by(rows)
            self._leave()
            stood_by = True

    def finish(self) -> None:
        """Stand by until all ranks have finished."""
        while True:
            rows = self._meet(Ask.FINISHED, "finish", False, 0)
            if self.active:
                self._stand_by(rows)
            self._leave()
            if not self.active:
                self.active = list(range(self.size))
                return

    def announce(self, failure: Failure) -> Callable[[float], dict[int, Failure] | None]:
        """Tell the others of a failure. The result waits that many seconds for all ranks' failures."""
        self._enter()
        poll = self._send(Ask.FAILED, "fail", False, 0, NO_NOTES)

        def wait(seconds: float) -> dict[int, Failure] | None:
            start = perf_counter()
            while poll() is None:
                if perf_counter() - start > seconds:
                    return None
                self.control.pause(perf_counter() - start)
            return self._share_failures(failure)

        return wait

    def reset(self) -> None:
        """Forget the job that has just ended."""
        self.failure = None
        self.while_waiting = int
        self.active = list(range(self.size))
        self.uneven_sums = 0

    def _enter(self) -> None:
        if self.failure:
            raise self.failure
        if not self._busy.acquire(blocking=False):
            raise SyncError(
                f"{call_site()}: another collective is still open on this rank, in a second thread or "
                "cut short by an exception. Step optimizers and call hvdrl from one thread at a time."
            )

    def _leave(self) -> None:
        self._watchdog.transfers.end()
        self._busy.release()

    def _meet(self, ask: Ask, what: str, everyone: bool, amount: int) -> Rows:
        self._enter()
        return self._exchange(ask, what, everyone, amount, NO_NOTES)

    def _send(self, ask: Ask, what: str, everyone: bool, amount: int, notes: Sequence[int]) -> Poll:
        self._watchdog.requests += 1
        return self.control.start_rows([ask, digest(what), everyone, amount, self.raises_flag(), *notes])

    def _exchange(self, ask: Ask, what: str, everyone: bool, amount: int, notes: Sequence[int]) -> Rows:
        """Exchange headers, and raise on every rank unless they fit together."""
        while True:  # A rank may ask for two things by itself. The others then ask again for what they want.
            rows = self._wait(self._send(ask, what, everyone, amount, notes), what)
            asks = [row[ASK] for row in rows]
            if Ask.CONNECT in asks and Ask.FAILED not in asks and self.connect_for_captures:
                self._watchdog.transfers.begin("prepare for CUDA graphs")
                self.connect_for_captures()
                self.connect_for_captures = None
                self._watchdog.transfers.end()
                done = Ask.CONNECT
            elif Ask.OFFER in asks and Ask.FAILED not in asks:
                done = Ask.OFFER
            else:
                break
            self._asides += 1
            if ask == done:
                return rows

        self._rows = rows
        self.active = [rank for rank, row in enumerate(rows) if row[ASK] != Ask.FINISHED]
        requests = {tuple(rows[rank][:AMOUNT]) for rank in self.active}
        if len(requests) > 1 and any(request[ASK] != Ask.MEET for request in requests):
            self.active = [r for r in self.active if not _is_patient(rows[r])]
            requests = {tuple(rows[rank][:AMOUNT]) for rank in self.active}
        if any(request[ASK] == Ask.FAILED for request in requests):
            self.failure = RankFailedError(self._share_failures(None))
            raise self.failure
        if len(requests) > 1 or (len(self.active) < self.size and any(r[EVERYONE] for r in requests)):
            raise self._mismatch(
                "has finished" if ask == Ask.FINISHED else f"wants to {what}, at {call_site()}"
            )
        self._watchdog.transfers.begin(what)
        return rows

    def _wait(self, poll: Poll, what: str) -> Rows:
        start = perf_counter()
        with _profiled("hvdrl: wait"):
            while (rows := poll()) is None:
                waited = perf_counter() - start
                if waited > 0.05:
                    self._watchdog.still_waiting(waited, what)
                self.while_waiting()
                self.control.pause(waited)
        self.seconds_waiting += perf_counter() - start
        return rows

    def _mismatch(self, request: str) -> SyncError:
        requests = self._abandon(request)
        return SyncError(
            "The ranks have taken different paths:\n"
            + "".join(f"  rank {rank} {request}\n" for rank, request in enumerate(requests))
            + "All ranks must step the same optimizers in the same order. Use the call that fits:\n"
            "  an order or a choice that is drawn at random: draw it inside `with hvdrl.same_random():`\n"
            "  a number of steps that follows a rank's own data: take `round(hvdrl.mean(count))` steps\n"
            "  a stop or a skip, as at a KL limit: decide it with `if hvdrl.any(kl > limit):`\n"
            "  work for one rank alone: put it in a function decorated with @hvdrl.main_only"
        )

    def _share_failures(self, failure: Failure | None) -> dict[int, Failure]:
        return {rank: found for rank, found in enumerate(self._abandon(failure)) if found}

    def _abandon(self, reason: T) -> list[T]:
        """End a collective that cannot be done, on every rank, and return each rank's reason."""
        reasons = share(self.control, reason)
        self._generation += 1
        self.active = list(range(self.size))
        self._leave()
        return reasons

    def _start_sums(self, key: int, tensors: list[torch.Tensor], captured: bool = False) -> list[Finish]:
        return [
            self.route(tensor, captured).start_sum(tensor, f"{self._generation}.{key}.{index}")
            for index, tensor in enumerate(tensors)
        ]

    @staticmethod
    def _finish_sums(pending: list[Finish]) -> None:
        with _profiled("hvdrl: sum"):
            for finish in pending:
                finish()

    def _receive_broadcast(self, rows: Rows, data: bytes) -> bytes:
        root = max(range(self.size), key=lambda rank: rows[rank][AMOUNT])
        return self.control.broadcast_bytes(data, rows[root][AMOUNT], root)

    def _stand_by(self, rows: Rows) -> None:
        """Take part in the active ranks' collective, and contribute nothing."""
        header = rows[self.active[0]]
        if header[ASK] == Ask.GATHER:
            self.control.gather_bytes(b"", [row[AMOUNT] for row in rows])
        elif header[ASK] == Ask.BROADCAST:
            self._receive_broadcast(rows, b"")
        elif any(row[AMOUNT] for row in rows):
            self.uneven_sums += 1
            layouts: list[Any] = share(self.control, None)
            zeros = [
                torch.zeros(n, dtype=dtype, device=device) for n, dtype, device in layouts[self.active[0]]
            ]
            self._finish_sums(self._start_sums(header[WHAT], zeros))
