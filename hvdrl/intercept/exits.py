"""`sys.exit`, `os._exit` and `sys.excepthook`: how the script ends."""

import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from hvdrl.base.credentials import without_credentials
from hvdrl.base.frames import call_site, package_of
from hvdrl.base.patches import Patches
from hvdrl.errors import RankFailedError

_SHOWN = "_hvdrl_shown"


def on_exit_call(patches: Patches, callback: Callable[[SystemExit], None]) -> None:
    """Call back at each `sys.exit`. An exit handler has no other way to learn the code."""

    def exit(original: Callable[..., NoReturn], code: Any = None) -> NoReturn:
        callback(SystemExit(code))
        original(code)

    patches.wrap(sys, "exit", exit)


def on_sudden_exit(patches: Patches, callback: Callable[[int, str], None]) -> None:
    """Call back at each `os._exit` that is not hvdrl's own, with its code and its line."""

    def exit(original: Callable[[int], NoReturn], status: int) -> NoReturn:
        if package_of(sys._getframe(2)) != "hvdrl":
            callback(status, call_site())
        original(status)

    patches.wrap_everywhere(os, "_exit", exit)


def mask_at_exit(error: BaseException) -> None:
    """If Python is to print this error, and its traceback holds a credential, print it masked."""
    text = "".join(traceback.format_exception(error))
    if without_credentials(text) != text:
        _replace_at_exit(error, without_credentials(text))


def mute_at_exit(error: BaseException) -> None:
    """The error has been shown, by this rank or another. If it ends the script, Python need not repeat it."""
    _replace_at_exit(error, "")


def _replace_at_exit(error: BaseException, text: str) -> None:
    """This hook has to outlast the job, since Python calls it later. It passes every other error on."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        if hasattr(value, _SHOWN):
            print(getattr(value, _SHOWN), end="", file=sys.stderr)
        elif not isinstance(value, RankFailedError):
            previous(kind, value, trace)

    object.__setattr__(error, _SHOWN, text)
    if previous.__module__ != __name__:
        sys.excepthook = hook
