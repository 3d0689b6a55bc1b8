"""Finds the user's code on the call stack, for messages and for discovery."""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType

_PLUMBING = frozenset({"hvdrl", "torch", "contextlib", "copy", "functools", "runpy", "click", "importlib"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def package_of(frame: FrameType) -> str:
    """The top-level package whose code the frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_installed(file: object) -> bool:
    """Whether the file is part of Python or of an installed package, and so not the user's own code."""
    return "-packages" in str(file) or str(file).startswith((_STANDARD_LIBRARY, "<frozen"))


def in_script(frame: FrameType) -> bool:
    """Whether the frame runs the user's own code."""
    return not is_installed(frame.f_code.co_filename) and package_of(frame) not in _PLUMBING


def user_frames() -> Iterator[FrameType]:
    """The calling frames, innermost first, without those of hvdrl, torch and their helpers."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if package_of(frame) not in _PLUMBING:
            yield frame
        frame = frame.f_back


def script_frames() -> Iterator[FrameType]:
    """Those that run the user's own code."""
    return (frame for frame in user_frames() if not is_installed(frame.f_code.co_filename))


def call_site(short: bool = False) -> str:
    """`file:line` of the user's innermost frame. The short form is the same on every host."""
    for frame in user_frames():
        name = frame.f_code.co_filename
        return f"{os.path.basename(name) if short else name}:{frame.f_lineno}"
    return "the end of the script"


def running(code: CodeType) -> FrameType | None:
    """The innermost frame of this thread that runs it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def assign(frame: FrameType, name: str, value: object) -> None:
    """Set a variable of running code."""
    is_local = name in frame.f_locals or name in frame.f_code.co_varnames + frame.f_code.co_cellvars
    (frame.f_locals if is_local else frame.f_globals)[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
