"""A rank's child processes (loader workers, vector environments) neither join the job nor outlive it."""

import ctypes
import multiprocessing
import multiprocessing.spawn
import os
import signal
import sys

_RANK_PID = "_HVDRL_RANK_PID"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


def python_command(module: str) -> list[str]:
    """Calls a module's `main`, without the working directory on `sys.path`."""
    return [sys.executable, "-c", f"import sys; del sys.path[0]; from {module} import main; sys.exit(main())"]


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
    """Let the processes that this one starts know that they are its children."""
    os.environ[_RANK_PID] = str(os.getpid())


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process that signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, int(number))


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, so that it can end them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
