"""A rank's child processes (loader workers, vector environments) neither join the job nor outlive it."""

import ctypes
import multiprocessing
import multiprocessing.spawn
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from hvdrl.plugins.patches import Patches

_RANK_PID = "_HVDRL_RANK_PID"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


def is_importing_parent() -> bool:
    """True while a spawned process imports its parent's script again."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def is_child() -> bool:
    """True in a process that a rank started, which inherits the launcher's variables too."""
    pid = str(os.getpid())
    return (
        is_importing_parent()
        or multiprocessing.parent_process() is not None
        or os.environ.get(_RANK_PID, pid) != pid
    )


def mark_as_rank() -> None:
    os.environ[_RANK_PID] = str(os.getpid())


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(number))


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, so that it can end them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tie_children(patches: Patches) -> None:
    """Have the kernel kill the children started from now on when this rank dies."""

    # The signal comes when the starting thread ends, so only the main thread's children can have it.
    def from_main_thread() -> bool:
        return threading.current_thread() is threading.main_thread()

    def fork(original: Callable[[], int]) -> int:
        tie = from_main_thread()
        pid = original()
        if pid == 0 and tie:
            die_with_parent()
        return pid

    patches.wrap(os, "fork", fork)
    call_in_spawned(patches, die_with_parent, when=from_main_thread)


def call_in_spawned(
    patches: Patches, function: Callable[[], None], when: Callable[[], bool] = lambda: True
) -> None:
    """Have the processes that are spawned from now on call this before anything else."""

    def preparation(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        return original(name) | ({f"hvdrl.{function.__name__}": _OnArrival(function)} if when() else {})

    patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)


class _OnArrival:
    """Calls its function when it is unpickled."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self._function, ()
