"""A rank's part in Horovod's elastic mode.

When hosts come or go, a rank replaces its process with a fresh one, takes its new place from Horovod's driver,
and runs the script from the top. The checkpoint does the rest, and no library is left with stale state.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn
from urllib.request import ProxyHandler, build_opener

import psutil

from hvdrl.comm import library
from hvdrl.errors import SetupError
from hvdrl.host import exits

_PLACE = [f"HOROVOD_{scope}{name}" for scope in ("", "LOCAL_", "CROSS_") for name in ("RANK", "SIZE")]
_REJOINING = "_HVDRL_REJOINING"
_MEETING_SECONDS = 120  # A rank that dies before all have met would leave the others waiting.


class _Membership:
    def __init__(self) -> None:
        self.start = (list(sys.orig_argv), dict(os.environ), os.getcwd())
        self.changed = False
        self.failure_code = 0
        self.leaving = threading.Lock()

    def on_hosts_updated(self, timestamp: int, kind: int) -> None:
        self.changed = True


_membership: _Membership | None = None


def is_launch() -> bool:
    """Whether Horovod's elastic driver started this process."""
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def join() -> None:
    """Learn this process's place. The launcher's variables hold the one that it had at first."""
    global _membership
    _membership = _Membership()
    hvd = library.import_horovod()
    from horovod.runner.elastic.worker import WorkerNotificationManager

    if _REJOINING in os.environ:
        _ask_for_place()
    notifications = WorkerNotificationManager()
    notifications.register_listener(_membership)
    notifications.init()
    timer = threading.Timer(_MEETING_SECONDS, rejoin)
    timer.start()
    try:
        library.start_horovod(hvd)
    finally:
        timer.cancel()


def _ask_for_place() -> None:
    """The driver answers once every rank has asked or failed."""
    from horovod.runner.elastic.rendezvous import GET_RANK_AND_SIZE

    address, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
    slot = f"{os.environ['HOROVOD_HOSTNAME']}:{os.environ['HOROVOD_LOCAL_RANK']}"
    with build_opener(ProxyHandler({})).open(f"http://{address}:{port}/{GET_RANK_AND_SIZE}/{slot}") as answer:
        place = answer.read().decode().split(",")
    if place[0] == "-1":  # This host has been taken out of the job.
        exits.now(0)
    os.environ.update(zip(_PLACE, place, strict=True))


def hosts_changed() -> bool:
    """Whether the driver has said that hosts have come or gone."""
    return _membership is not None and _membership.changed


def give_up(exit_code: int) -> None:
    """The script has failed on some rank. Going on without that rank would hide the bug."""
    if _membership:
        _membership.failure_code = exit_code or 1


def rejoin() -> NoReturn:
    """Replace this process with a fresh one, which asks the driver for its new place."""
    assert _membership is not None
    _membership.leaving.acquire()  # Both of a rank's threads notice a lost peer.
    if _membership.failure_code:
        exits.now(_membership.failure_code)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if os.getsid(child.pid) == os.getsid(0):  # Not the MLflow writer, which finishes by itself.
                child.kill()
    exits.flush_output()
    arguments, environment, folder = _membership.start
    os.chdir(folder)
    for name in os.listdir("/proc/self/fd"):  # Gloo's sockets must close, for the peers to notice.
        with suppress(OSError):
            os.set_inheritable(int(name), int(name) <= 2)
    os.execve(sys.executable, arguments, environment | {_REJOINING: "1"})


def guarded(hvd: ModuleType) -> Any:
    """Horovod, as the transports should call it."""
    if not is_launch():
        return hvd
    if _membership is None:
        raise SetupError(
            "Start an elastic job with `hvdrl run --min-np ...`, which takes horovodrun's flags for it. "
            "Under horovodrun itself the script could not start again when the ranks change."
        )
    return _Rejoining(hvd)


class _Rejoining:
    def __init__(self, hvd: ModuleType) -> None:
        self._hvd = hvd
        self.Sum = hvd.Sum

    def __getattr__(self, name: str) -> Callable[..., Any]:
        from horovod.common.exceptions import HorovodInternalError

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self._hvd, name)(*args, **kwargs)
            except HorovodInternalError:
                rejoin()

        setattr(self, name, call)
        return call
