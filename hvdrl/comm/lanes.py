"""Sums that a rank starts by itself, before it knows whether the other ranks will."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from hvdrl.comm.transports import Finish, SumTransport

_POLL = 0.003  # Seconds. A socket's buffer lasts for several of these.
_CALLS = 12  # At each poll, since one call moves one piece of a message.
_WINDOW = 8  # Sums at a time. MPI holds a copy of each.
_numbers = itertools.count()
_abandoned: list["Lane"] = []  # A transport may still write to their tensors.


class Lane:
    """A fixed sequence of sums on a channel of its own, so that those that are unanswered hold up nothing else.

    All ranks open it together. Nobody waits for a sum until the ranks have told each other how many they have started.
    """

    def __init__(self, transport: SumTransport, wires: Sequence[torch.Tensor]) -> None:
        self._transport = transport
        self._forms = [(wire.numel(), wire.dtype, wire.device) for wire in wires]
        self._name = f"lane{next(_numbers)}"
        self._pending: list[tuple[Finish, torch.Tensor]] = []  # MPI does not keep the tensors alive.

    @property
    def started(self) -> int:
        return len(self._pending)

    def start(self, wire: torch.Tensor) -> None:
        """The next sum of the sequence."""
        self._pending.append((self._transport.start_sum(wire, f"{self._name}.{self.started}"), wire))

    def finish(self, count: int, after_each: Callable[[int], None] | None) -> None:
        """Wait for as many sums as any rank has started. To those that it has not, this rank adds zeros."""
        for size, dtype, device in self._forms[self.started : count]:
            self.start(torch.zeros(size, dtype=dtype, device=device))
        for index, (finish, _) in enumerate(self._pending):
            finish()
            if after_each:
                after_each(index)
        self._pending = []

    def close(self) -> None:
        """On every rank. Only a job that fails leaves sums unfinished."""
        if self._pending:
            _abandoned.append(self)
        if isinstance(self._transport, BackgroundMpi):
            self._transport.close()


class BackgroundMpi:
    """MPI moves bytes only while it is being called, so a thread calls it. A blocking sum would spin a core."""

    def __init__(self, mpi: ModuleType) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._queued: deque[torch.Tensor] = deque()
        self._running: deque[Any] = deque()
        self._count = self._done = 0
        self._moving = threading.Lock()
        self._wanted = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._drive, name="hvdrl-sums", daemon=True)
        self._thread.start()

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        self._queued.append(tensor)
        self._count = number = self._count + 1
        self._wanted.set()

        def finish() -> None:
            with self._moving:
                while self._done < number:
                    self._move()

        return finish

    def close(self) -> None:
        self._closed = True
        self._wanted.set()
        self._thread.join()
        if not self._running:
            self._comm.Free()

    def _drive(self) -> None:
        while not self._closed:
            self._wanted.wait()
            self._wanted.clear()
            while self._done < self._count and not self._closed:
                with self._moving:
                    for _ in range(_CALLS):
                        self._move()
                time.sleep(_POLL)

    def _move(self) -> None:
        while self._queued and len(self._running) < _WINDOW:
            # By its address: an array would count as a view of the gradients that the script holds.
            wire, mpi = self._queued.popleft(), self._mpi
            kind = mpi.Datatype.fromcode(torch.empty(0, dtype=wire.dtype, device="cpu").numpy().dtype.char)
            memory = mpi.buffer.fromaddress(wire.data_ptr(), wire.nbytes)
            self._running.append(self._comm.Iallreduce(mpi.IN_PLACE, [memory, kind]))
        if self._running and self._running[0].Test():
            self._running.popleft()
            self._done += 1
