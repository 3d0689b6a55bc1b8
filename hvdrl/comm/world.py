"""This process's connection to the other ranks. It is made once, and lasts until the process exits."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

from hvdrl.base.frames import call_site
from hvdrl.comm import elastic, library, process_group, routes
from hvdrl.comm.group import Group
from hvdrl.comm.lanes import BackgroundMpi, Lane
from hvdrl.comm.lockstep import Lockstep
from hvdrl.comm.quorum import Quorum
from hvdrl.comm.transports import (
    Advising,
    HorovodTransport,
    MpiTransport,
    SumTransport,
    ThroughHost,
    Transport,
    share,
)
from hvdrl.comm.watchdog import Watchdog
from hvdrl.errors import Failure, SetupError, SyncError, UnsupportedError
from hvdrl.host import allocator, children, devices, exits
from hvdrl.host.placement import Placement, placement
from hvdrl.options import Options

GRACE = 2.0
"""How long a failed rank waits for the others to notice."""
RECORDING = 5.0
"""How much longer it waits, before it aborts the job, for rank 0 to record the failure.

MLflow's writer may need more, and then goes on alone."""
_ABORT_SECONDS = 3  # MPI's abort hangs when the launcher is cut off.


class World:
    """Starts Horovod and MPI, chooses the route, and owns the lockstep and the watchdog."""

    def __init__(self, place: Placement, options: Options) -> None:
        self.place = place
        self.before_exit: list[Callable[[], None]] = []
        self._pid = os.getpid()
        self._gpu = devices.device() != "cpu:0"
        self._hvd = elastic.guarded(library.import_horovod())
        self._mpi = library.import_mpi(place) if place.launcher == "mpi" else None
        started_by_script = self._hvd.is_initialized()
        # Horovod's cycle depends on the ranks' cores. Under Gloo it has to start before they can be compared.
        self.hardware: list[devices.Hardware] = []
        if not self._mpi:
            self._start_horovod()
        control = self._channel("control")
        self.hardware = share(control, devices.own_hardware())
        if self._mpi:
            self._start_horovod()
        if self._hvd.size() != place.size:
            raise SetupError(
                f"The launcher started {place.size} processes, but Horovod sees {self._hvd.size()}. "
                "Start the job with horovodrun or `hvdrl run`; under Slurm, use `srun --mpi=pmix`."
            )
        self._means = routes.Means(
            mpi=self._mpi is not None,
            gpu=any(entry.gpu for entry in self.hardware),
            shared_gpu=routes.shares_a_gpu(self.hardware),
            horovod_nccl=bool(self._hvd.nccl_built()),
            torch_nccl=process_group.has_nccl(),
            elastic=elastic.is_launch(),
        )
        self.route = self._choose(options)
        if not self.route.uses_horovod and not started_by_script:
            # Its thread waits for the other ranks' by spinning. Once their cycles drift apart, that takes a core.
            self._hvd.shutdown()
        children.mark_as_rank()
        if not self._gpu:
            allocator.keep_freed_memory()
        if self._means.shared_gpu:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            os.environ["NCCL_HOSTID"] = f"hvdrl-rank-{place.rank}"
        self._groups = process_group.ProcessGroups(place, control)
        horovod, advice = HorovodTransport(self._hvd, "gradients"), routes.nccl_advice(self.hardware)
        self._on_cpu: dict[str, SumTransport] = {"mpi4py": control, "horovod": horovod, "torch": self._groups}
        self._on_gpu: dict[str, SumTransport] = {
            "host": ThroughHost(self._transport_for),
            "horovod": Advising(horovod, advice),
            "torch": Advising(self._groups, advice),
        }
        self.watchdog = Watchdog(place, self._channel("watchdog"))
        self.watchdog.advice = advice if self._gpu else ""
        self.lockstep = Lockstep(place, control, self.watchdog)
        self.lockstep.route, self.lockstep.no_capture = self._transport_for, self.route.no_capture
        self.lockstep.open_lane, self.lockstep.connect_for_captures = (
            self._open_lane,
            self._connect_for_captures,
        )
        self.quorum = Quorum(self.lockstep, self._channel("quorum"))

    def configure(self, options: Options) -> None:
        devices.check_hardware(self.hardware, options.share_gpus)
        self.route = self._choose(options)
        self.lockstep.no_capture = self.route.no_capture
        if self.route.uses_horovod and not self._hvd.is_initialized():
            self._start_horovod()
        self.watchdog.warn_after, self.watchdog.timeout = options.warn_after, options.timeout

    def abort(self, failure: Failure) -> NoReturn:
        """End every rank, wherever it is."""
        self.watchdog.warn_of_abort(failure, RECORDING)
        exits.tell_supervisor()
        if self._mpi:
            exits.flush_output()
            exits.within(_ABORT_SECONDS)
            self._mpi.COMM_WORLD.Abort(failure.exit_code)
        exits.now(failure.exit_code)

    def _channel(self, name: str) -> Transport:
        return MpiTransport(self._mpi) if self._mpi else HorovodTransport(self._hvd, name)

    def _choose(self, options: Options) -> routes.Route:
        return routes.choose(options.transport, options.compression != "none", self._means)

    def _transport_for(self, tensor: torch.Tensor, captured: bool = False) -> SumTransport:
        if not tensor.is_cpu:
            return self._on_gpu["torch" if captured else self.route.gpu]
        if captured:
            return self._groups
        if self.route.cpu == "mpi4py" and tensor.dtype == torch.float16:
            return self._on_cpu["horovod"]
        return self._on_cpu[self.route.cpu]

    def _open_lane(self, wires: list[torch.Tensor]) -> Lane | None:
        """torch's groups have none. NCCL starts a sum at once, which would hold the GPU until the others answer."""
        first, *others = {self._transport_for(wire) for wire in wires}
        if others:
            return None
        if self._mpi and first is self._on_cpu["mpi4py"]:
            return Lane(BackgroundMpi(self._mpi), wires)
        return Lane(first, wires) if first in (self._on_cpu["horovod"], self._on_gpu["horovod"]) else None

    def _connect_for_captures(self) -> None:
        try:
            self._groups.connect(torch.empty(0, device=devices.device()).device)
        except SyncError as error:
            raise SyncError(f"{error}\n{routes.nccl_advice(self.hardware)}") from error

    def _has_spare_cores(self) -> bool:
        if self.hardware:
            return all(devices.thread_share(self.hardware, rank) > 1 for rank in range(len(self.hardware)))
        return len(os.sched_getaffinity(0)) >= 2 * self.place.local_size  # Gloo's launcher binds no rank.

    def _start_horovod(self) -> None:
        library.start_horovod(self._hvd, library.gpu_settings(self._has_spare_cores()) if self._gpu else {})
        # `init` registered Horovod's shutdown, which has to come after ours.
        atexit.unregister(self._leave)
        atexit.register(self._leave)

    def leave_now(self) -> None:
        """For a process that is about to skip its exit handlers. MPI takes a rank that has not finalized for lost."""
        self._leave()
        self._hvd.shutdown()
        if self._mpi and not self._mpi.Is_finalized():
            self._mpi.Finalize()

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A forked child must not shut down its parent's connection.
        while self.before_exit:
            self.before_exit.pop()()
        error = uncaught_error()
        failure = Failure.of(error) if error else Failure("it exited in the middle of a collective")
        if self.lockstep.mid_collective:
            self.abort(failure)
        if not self.watchdog.leave(GRACE if error else None):
            self.watchdog.warn_of_abort(failure, RECORDING)
            if not self.watchdog.leave(1.0):  # Rank 0 may only have been busy with its MLflow run.
                self.abort(failure)
        self._groups.close()


_world: World | None = None
_solo = Group()
_alone = False


def connect(options: Options | None = None) -> World | None:
    """The connection, made if need be; None in a launch of one process."""
    global _world
    if _world is None and (place := placement()).size > 1:
        options = options or Options.from_environment()
        _world = World(place, options)
    if _world and options:
        _world.configure(options)
    return _world


def existing() -> World | None:
    """The connection, if it has been made."""
    return _world


def group() -> Group:
    """The ranks that a collective called from here would involve."""
    if _alone or placement().size == 1:
        return _solo
    if children.is_child():
        raise UnsupportedError(
            f"{call_site()}: a rank's child process is not part of the job, so it cannot exchange values "
            "with other ranks. Return the value to the rank's own process and call hvdrl there."
        )
    world = connect()
    return world.lockstep if world else _solo


@contextmanager
def alone() -> Iterator[None]:
    """Inside, collectives involve this rank only."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def uncaught_error() -> BaseException | None:
    """In an exit handler, the exception that is ending the script."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
