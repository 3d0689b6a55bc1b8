"""Sums through torch's own NCCL or Gloo, on the step's stream, where a CUDA graph can capture them.

The groups are not registered with `torch.distributed`, so libraries do not take the job for DDP.
"""

import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hvdrl.base import environment
from hvdrl.comm.transports import Finish, Transport, share
from hvdrl.errors import SyncError
from hvdrl.host import cuda
from hvdrl.host.placement import Placement

# The watchdog reports waits and only `timeout` ends them, so torch's own limits are lifted.
_NO_LIMIT = timedelta(days=14)
_NO_MONITOR = {"TORCH_NCCL_ENABLE_MONITORING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
# Or else NCCL would connect each of its algorithms at the first sum that uses it, which may be a captured one.
_CONNECT_ALL = {"NCCL_RUNTIME_CONNECT": "0"}

graphs: weakref.WeakSet[Any] = weakref.WeakSet()
"""The CUDA graphs that hold sums. NCCL waits for ever to shut down while one exists."""


def has_nccl() -> bool:
    """Whether torch has an NCCL of its own."""
    return bool(dist.is_nccl_available())


class ProcessGroups:
    """One per type of device, each connected when it is first needed and all ranks are known to be there."""

    def __init__(self, place: Placement, control: Transport) -> None:
        self._place = place
        self._control = control
        self._groups: dict[str, Any] = {}
        self._stores: list[_RelayedStore] = []  # torch does not keep a Python store alive.

    def start_sum(self, tensor: torch.Tensor, name: str) -> Finish:
        return partial(self._sum, tensor)

    def connect(self, device: torch.device) -> None:
        if device.type not in self._groups:
            self._groups[device.type] = self._connect(device)

    def close(self) -> None:
        for kind, group in self._groups.items():
            if kind == "cuda":
                torch.cuda.synchronize()
                for graph in graphs:
                    graph.reset()
                (getattr(group, "shutdown", None) or group._shutdown)()
        self._groups.clear()

    def _sum(self, tensor: torch.Tensor) -> None:
        self.connect(tensor.device)
        _allreduce(self._groups[tensor.device.type], tensor)

    def _connect(self, device: torch.device) -> Any:
        """Building the group blocks, so another thread does that. This one carries its messages."""
        store = _RelayedStore()
        self._stores.append(store)
        built: Future[Any] = Future()

        def build() -> None:
            try:
                built.set_result(self._build(store, device))
            except Exception as error:
                built.set_exception(error)

        with environment.defaults(_NO_MONITOR | _CONNECT_ALL):
            threading.Thread(target=build, name="hvdrl-connect", daemon=True).start()
            while True:
                done = bool(wait([built], 0.01).done)
                error = done and built.exception()
                ranks = share(self._control, (store.take_new(), done, error and repr(error)))
                for rank, (entries, _, failure) in enumerate(ranks):
                    if failure:
                        raise SyncError(f"Rank {rank} could not join torch's process group: {failure}")
                    store.receive(entries)
                if all(done for _, done, _ in ranks):
                    return built.result()

    def _build(self, store: "_RelayedStore", device: torch.device) -> Any:
        cuda.prepare_thread(device)
        on_gpu = device.type == "cuda"
        kind: Any = dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo
        group = kind(store, self._place.rank, self._place.size, _NO_LIMIT)
        with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else nullcontext():
            probe = torch.ones(1, device=device)
            _allreduce(group, probe)  # NCCL connects at its first sum.
            if probe.item() != self._place.size:
                raise SyncError(f"a sum of {self._place.size} ones gave {probe.item()}")
        return group


def _allreduce(group: Any, tensor: torch.Tensor) -> None:
    options = dist.AllreduceOptions()
    with suppress(AttributeError):  # An older torch uses a stream of its own, which `wait` joins.
        options.asyncOp = False
    if work := group.allreduce([tensor], options):
        work.wait()


class _RelayedStore(dist.Store):
    """Where the ranks leave their addresses. It needs no server, so no rank has to know how to reach one."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._new: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def take_new(self) -> dict[str, bytes]:
        with self._changed:
            new, self._new = self._new, {}
        return new

    def receive(self, entries: dict[str, bytes]) -> None:
        with self._changed:
            self._values.update(entries)
            self._changed.notify_all()

    def set(self, key: str, value: Any) -> None:
        with self._changed:
            self._values[key] = self._new[key] = bytes(value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.check(keys))
