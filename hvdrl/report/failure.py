"""Prints a rank's failure, once."""

import sys
import traceback
from types import TracebackType

from hvdrl.errors import Preempted, RankFailedError
from hvdrl.report.credentials import without_credentials

_SHOWN = "_hvdrl_shown"


def show(error: BaseException, rank: int) -> None:
    if isinstance(error, Preempted):
        print(f"\nhvdrl: {error}\n" * (rank == 0), end="", file=sys.__stderr__, flush=True)
        return
    text = without_credentials("".join(traceback.format_exception(error)))
    print(f"hvdrl: rank {rank} failed.\n{text}", end="", file=sys.__stderr__, flush=True)


def mute_at_exit(error: BaseException) -> None:
    """The error has been shown, by this rank or another. If it ends the script, Python need not repeat it."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        if not getattr(value, _SHOWN, False) and not isinstance(value, RankFailedError):
            previous(kind, value, trace)

    object.__setattr__(error, _SHOWN, True)
    if previous.__module__ != __name__:
        sys.excepthook = hook
