"""Moves bytes through mpi4py or Horovod. Every rank must make the same calls in the same order."""

import os
import pickle
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from hvdrl.errors import SyncError

T = TypeVar("T")
Rows = list[list[int]]
Poll = Callable[[], Rows | None]
Finish = Callable[[], object]

_CHUNK = 1 << 30  # MPI counts are 32-bit.


class SumTransport(Protocol):
    """Whatever can add a tensor over the ranks."""

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        """Prepare an in-place sum. One that is never finished must not block later calls."""


class Transport(SumTransport, Protocol):
    """One that can carry headers and bytes too."""

    def start_rows(self, row: list[int]) -> Poll:
        """Start to exchange one row per rank. The poll gives None until all rows are in."""

    def pause(self, waited: float) -> None:
        """Let time pass between two polls."""

    def gather_bytes(self, data: bytes, sizes: list[int]) -> list[bytes]: ...

    def broadcast_bytes(self, data: bytes, size: int, root: int) -> bytes: ...


def exchange(transport: Transport, row: list[int], pause: Callable[[float], None] | None = None) -> Rows:
    """Exchange rows among ranks that are known to be at the same point."""
    poll = transport.start_rows(row)
    start = time.perf_counter()
    while (rows := poll()) is None:
        (pause or transport.pause)(time.perf_counter() - start)
    return rows


def share(transport: Transport, value: T) -> list[T]:
    """Likewise, any value."""
    data = pickle.dumps(value)
    sizes = [size for (size,) in exchange(transport, [len(data)])]
    return [pickle.loads(part) for part in transport.gather_bytes(data, sizes)]


def _doze(waited: float) -> None:
    """Sleep for a twentieth of the time already lost, so that a long wait costs no CPU."""
    time.sleep(min(waited / 20, 0.01))


def _split(joined: np.ndarray, sizes: list[int]) -> list[bytes]:
    return [part.tobytes() for part in np.split(joined, np.cumsum(sizes)[:-1])]


class MpiTransport:
    """Through mpi4py, on a communicator of its own."""

    def __init__(self, mpi: ModuleType) -> None:
        self._mpi = mpi
        self._comm = mpi.COMM_WORLD.Dup()
        self._size = self._comm.Get_size()

    def start_rows(self, row: list[int]) -> Poll:
        mine = np.array(row, dtype=np.int64)
        rows = np.empty((self._size, len(row)), dtype=np.int64)
        request = self._comm.Iallgather(mine, rows)
        # MPI uses both arrays until the request ends, even if the caller gives up.
        self._in_use = mine, rows
        return lambda: rows.tolist() if request.Test() else None

    def pause(self, waited: float) -> None:
        if waited < 0.002:
            os.sched_yield()
        else:
            _doze(waited)

    def gather_bytes(self, data: bytes, sizes: list[int]) -> list[bytes]:
        joined = np.empty(sum(sizes), dtype=np.uint8)
        self._comm.Allgatherv([data, self._mpi.BYTE], [joined, sizes, self._mpi.BYTE])
        return _split(joined, sizes)

    def broadcast_bytes(self, data: bytes, size: int, root: int) -> bytes:
        buffer: Any = data or bytearray(size)
        for start in range(0, size, _CHUNK):
            self._comm.Bcast(memoryview(buffer)[start : start + _CHUNK], root=root)
        return buffer

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        return lambda: self._comm.Allreduce(self._mpi.IN_PLACE, tensor.numpy())


class HorovodTransport:
    """Horovod matches operations by name, so two channels can be in use at once."""

    def __init__(self, hvd: ModuleType, channel: str) -> None:
        self._hvd = hvd
        self._channel = f"hvdrl.{channel}"

    def start_rows(self, row: list[int]) -> Poll:
        mine = torch.tensor([row], dtype=torch.int64, device="cpu")
        handle = self._hvd.allgather_async(mine, name=f"{self._channel}.rows{len(row)}")
        return lambda: self._hvd.synchronize(handle).tolist() if self._hvd.poll(handle) else None

    def pause(self, waited: float) -> None:
        _doze(waited)  # Never spin: Horovod's own thread needs the core.

    def gather_bytes(self, data: bytes, sizes: list[int]) -> list[bytes]:
        # A leading byte, because Horovod cannot gather an empty tensor.
        mine = torch.frombuffer(bytearray(b"\0" + data), dtype=torch.uint8)
        joined = self._hvd.allgather(mine, name=f"{self._channel}.gather.{hash(tuple(sizes))}")
        return [part[1:] for part in _split(joined.numpy(), [size + 1 for size in sizes])]

    def broadcast_bytes(self, data: bytes, size: int, root: int) -> bytes:
        buffer: Any = bytearray(data or size)
        for chunk in torch.frombuffer(buffer, dtype=torch.uint8).split(_CHUNK):
            self._hvd.broadcast_(chunk, root, name=f"{self._channel}.broadcast.{root}.{len(chunk)}")
        return buffer

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        handle = self._hvd.allreduce_async_(tensor, name=f"{self._channel}.{name}", op=self._hvd.Sum)

        def finish() -> None:
            self._hvd.synchronize(handle)
            if tensor.is_cuda:
                # Horovod returns once the sum is queued, and has only the default stream wait for it.
                stream, default = torch.cuda.current_stream(), torch.cuda.default_stream()
                if stream != default:
                    stream.wait_stream(default)

        return finish


class Advising:
    """Adds what the user can do to the errors of NCCL, which name no fix."""

    def __init__(self, transport: SumTransport, advice: str) -> None:
        self._transport = transport
        self._advice = advice

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        plain = self._transport.start_sum(tensor, name)

        def finish() -> None:
            try:
                plain()
            except RuntimeError as error:
                raise SyncError(f"NCCL could not sum the gradients: {error}\n{self._advice}") from error

        return finish


class ThroughHost:
    """Sums a GPU tensor by way of a copy on the host."""

    def __init__(self, route: Callable[[torch.Tensor], SumTransport]) -> None:
        self._route = route

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        copy = tensor.cpu()
        finish = self._route(copy).start_sum(copy, name)
        return lambda: (finish(), tensor.copy_(copy))
