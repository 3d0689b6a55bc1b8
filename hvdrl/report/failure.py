"""Prints a rank's failure, once."""

import os
import re
import signal
import sys
import traceback

from hvdrl.base.credentials import without_credentials
from hvdrl.base.frames import is_installed
from hvdrl.errors import Failure, Preempted, Terminated
from hvdrl.host import endings
from hvdrl.host.endings import Note
from hvdrl.host.placement import placement

_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Horovod has been shut down|Broken pipe")
_IN_USE = re.compile(r"address (is )?already in use|EADDRINUSE|port \S* ?is (already )?in use", re.IGNORECASE)
_PORT = (
    "hvdrl: every rank runs the whole script, so the ranks of a host ask for the same port. Give each its own, as "
    "in `port + hvdrl.local_rank()`, or start a server that is needed once in a function with @hvdrl.main_only.\n"
)


def show(error: BaseException, rank: int) -> None:
    """Print the traceback with its rank, or one line where the rank is not at fault. `hvdrl run` gets a note."""
    if isinstance(error, Terminated):
        note = Note("stopped", rank, 0, signal.Signals(error.number).name)
        text = f"\nhvdrl: {error}\n" * (rank == 0 and not endings.has_listener())
    elif isinstance(error, Preempted):
        note = Note("stopped", rank, error.number, str(error))
        in_last_line = error.number and endings.has_listener()
        text = f"\nhvdrl: {error}\n" * (rank == 0 and not in_last_line)
    elif isinstance(error, KeyboardInterrupt):
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_scripts(frame.filename)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        note, text = Note("stopped", rank), f"\nhvdrl: rank {rank} was interrupted{place}.\n"
    elif is_lost_peer(error):
        note, text = Note("lost", rank), f"hvdrl: rank {rank} has lost its connection to another rank.\n"
    else:
        note = Note("failed", rank, 1, without_credentials(Failure.of(error).summary))
        text = (
            f"hvdrl: rank {rank} failed.\n{without_credentials(''.join(traceback.format_exception(error)))}"
        )
        text += _PORT * bool(placement().size > 1 and _IN_USE.search(text))
    print(text, end="", file=sys.__stderr__, flush=True)
    if not isinstance(error, Preempted) or error.number:
        note.send()


def is_lost_peer(error: BaseException) -> bool:
    """Under Gloo, the ranks that are left when one dies get an error of their own."""
    return type(error).__name__ == "HorovodInternalError" and bool(_LOST_PEER.search(str(error)))


def _is_the_scripts(file: str) -> bool:
    return not is_installed(file) and not file.startswith(("<", os.path.dirname(os.path.dirname(__file__))))
