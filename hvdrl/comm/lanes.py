"""Sums that a rank starts by itself, before it knows whether the other ranks will."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from hvdrl.comm.transports import Finish, SumTransport

_POLL = 0.001  # Seconds. A socket's buffer lasts for several of these.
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
        self._requests: list[Any] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._drive, name="hvdrl-sums", daemon=True)
        self._thread.start()

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, tensor.numpy())
        with self._changed:
            self._requests.append(request)
            self._changed.notify()

        def finish() -> None:
            with self._changed:
                request.Wait()
                self._requests = [other for other in self._requests if other]

        return finish

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        if not self._requests:
            self._comm.Free()

    def _drive(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._requests))
                if self._closed:
                    return
                self._mpi.Request.Testsome(self._requests)
            time.sleep(_POLL)
