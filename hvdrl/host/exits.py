"""Ends this process where an orderly exit could hang."""

import faulthandler
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

SUPERVISOR = "_HVDRL_SUPERVISOR"
ABORTED = signal.SIGUSR2
"""Tells `hvdrl run` that the job is over, whatever its launcher thinks."""


def now(code: int) -> NoReturn:
    """Exit without running any exit handler."""
    flush_output()
    os._exit(code)


def within(seconds: float) -> None:
    """From a thread that needs no GIL, which a call into MPI may hold."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))


def tell_supervisor() -> None:
    """On another host the same number may be any process, so it must be an ancestor's, with the same start."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if identify(parent) == os.environ.get(SUPERVISOR):
                parent.send_signal(ABORTED)


def identify(process: psutil.Process) -> str:
    """A name for the process that no other has, even after its number is used again."""
    return f"{process.pid}-{process.create_time() - psutil.boot_time():.2f}"


def flush_output() -> None:
    """Flush the standard streams, whichever of them still work."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
