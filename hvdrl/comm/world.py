"""This process's connection to the other ranks. It is made once, and lasts until the process exits."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from hvdrl.comm import allocator, children, devices, elastic, exits, library
from hvdrl.comm.group import Group
from hvdrl.comm.lockstep import Lockstep
from hvdrl.comm.placement import Placement, placement
from hvdrl.comm.transports import HorovodTransport, MpiTransport, ThroughHost, Transport, share
from hvdrl.comm.watchdog import Watchdog
from hvdrl.errors import Failure, SetupError, UnsupportedError
from hvdrl.frames import call_site
from hvdrl.options import Options

GRACE = 2.0
"""How long a failed rank waits for the others to notice."""
RECORDING = 9.0
"""How much longer it waits, before it aborts the job, for rank 0 to record the failure."""
_ABORT_SECONDS = 3  # MPI's abort hangs when the launcher is cut off.


class World:
    def __init__(self, place: Placement, options: Options) -> None:
        self.place = place
        self.before_exit: list[Callable[[], None]] = []
        self._pid = os.getpid()
        self._gpu = devices.device() != "cpu:0"
        self._hvd = elastic.guarded(library.import_horovod())
        self._mpi = library.import_mpi(place) if place.launcher == "mpi" else None
        started_by_script = self._hvd.is_initialized()
        self._start_horovod()
        if self._hvd.size() != place.size:
            raise SetupError(
                f"The launcher started {place.size} processes, but Horovod sees {self._hvd.size()}. "
                "Start the job with horovodrun or `hvdrl run`; under Slurm, use `srun --mpi=pmix`."
            )
        if self._may_idle(options) and not started_by_script:
            # Its thread waits for the other ranks' by spinning. Once their cycles drift apart, that takes a core.
            self._hvd.shutdown()
        children.mark_as_rank()
        if not self._gpu:
            allocator.keep_freed_memory()
        self._horovod = HorovodTransport(self._hvd, "gradients")
        control = self._channel("control")
        self.watchdog = Watchdog(place, self._channel("watchdog"))
        self.lockstep = Lockstep(place, control, self.watchdog)
        self.seats = share(control, devices.own_seat())
        self.transport = ""

    def configure(self, options: Options) -> None:
        devices.check_seats(self.seats, options.share_gpus)
        if not self._may_idle(options) and not self._hvd.is_initialized():
            self._start_horovod()
        self.watchdog.warn_after, self.watchdog.timeout = options.warn_after, options.timeout
        on_host = self._horovod if self._needs_horovod(options) else self.lockstep.control
        # NCCL refuses two ranks on one GPU, so those ranks sum on the host.
        shared = len({seat.gpu for seat in self.seats}) < len(self.seats)
        on_gpu = ThroughHost(on_host) if shared or not self._hvd.nccl_built() else self._horovod
        self.lockstep.route = lambda tensor: on_host if tensor.is_cpu else on_gpu
        if self._gpu and on_gpu is self._horovod:
            self.transport = "Horovod (NCCL)"
        elif self._mpi is None:
            self.transport = "Horovod (Gloo)"
        else:
            self.transport = "Horovod (MPI)" if on_host is self._horovod else "mpi4py"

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

    def _needs_horovod(self, options: Options) -> bool:
        return self._mpi is None or options.transport == "horovod" or options.compression != "none"

    def _may_idle(self, options: Options) -> bool:
        return not (self._gpu or self._needs_horovod(options))

    def _start_horovod(self) -> None:
        library.start_horovod(self._hvd)
        # `init` registered Horovod's shutdown, which has to come after ours.
        atexit.unregister(self._leave)
        atexit.register(self._leave)

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A forked child must not shut down its parent's connection.
        while self.before_exit:
            self.before_exit.pop()()
        error = uncaught_error()
        failure = Failure.of(error) if error else Failure("it exited in the middle of a collective")
        if self.lockstep.torn:
            self.abort(failure)
        if not self.watchdog.leave(GRACE if error else None):
            self.watchdog.warn_of_abort(failure, RECORDING)
            if not self.watchdog.leave(1.0):  # Rank 0 may only have been busy with its MLflow run.
                self.abort(failure)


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
