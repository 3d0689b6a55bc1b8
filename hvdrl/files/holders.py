"""The files that this process and its children have open."""

import fcntl
import gc
import io
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import psutil

from hvdrl.files.scope import within


def held(root: str) -> set[str]:
    """The paths in that folder which are open, or are a child's argument or working directory."""
    own = psutil.Process()
    found = {file.path for file in own.open_files()}
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            found |= {*child.cmdline(), child.cwd(), *(file.path for file in child.open_files())}
    return {path for path in found if within(path, root)}


def being_written() -> set[str]:
    """By this process, other than as its standard output or error."""
    return {file.path for file in psutil.Process().open_files() if file.flags & os.O_ACCMODE and file.fd > 2}


def handles(paths: Collection[str], kinds: Collection[type] = (io.FileIO,)) -> list[tuple[str, Any]]:
    """Python's file objects that write to those paths. Compiled code, such as SQLite, has none."""
    found = []
    for file in (thing for thing in gc.get_objects() if type(thing) in kinds) if paths else ():
        with suppress(OSError, ValueError):  # It is closed, or is no file's.
            if file.writable() and (path := os.readlink(f"/proc/self/fd/{file.fileno()}")) in paths:
                found.append((path, file))
    return found


def redirect(old: str, new: str) -> None:
    """Have this process's handles on one file go on in its copy. A script often leaves its log open until it exits."""
    for file in psutil.Process().open_files():
        if file.path == old:
            move_handle(file.fd, new)


def move_handle(descriptor: int, path: str) -> None:
    """It keeps its mode and its position."""
    new = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
    os.lseek(new, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(new, descriptor, os.get_inheritable(descriptor))
    os.close(new)
