"""`sys.exit` and `sys.excepthook`: how the script ends."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from hvdrl.base.patches import Patches
from hvdrl.errors import RankFailedError

_SHOWN = "_hvdrl_shown"


def on_exit_call(patches: Patches, callback: Callable[[SystemExit], None]) -> None:
    """Call back at each `sys.exit`. An exit handler has no other way to learn the code."""

    def exit(original: Callable[..., NoReturn], code: Any = None) -> NoReturn:
        callback(SystemExit(code))
        original(code)

    patches.wrap(sys, "exit", exit)


def mute_at_exit(error: BaseException) -> None:
    """The error has been shown, by this rank or another. If it ends the script, Python need not repeat it.

    This hook has to outlast the job, since Python calls it later. It passes every other error on.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        if not getattr(value, _SHOWN, False) and not isinstance(value, RankFailedError):
            previous(kind, value, trace)

    object.__setattr__(error, _SHOWN, True)
    if previous.__module__ != __name__:
        sys.excepthook = hook
