"""The programs that a rank starts. On a rank above 0 they work in its layer, and so have its view of the disk.

In a sweep's trial, the files that they are given become the trial's own.
"""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hvdrl.base.frames import in_script, package_of, user_frames
from hvdrl.base.patches import Patches
from hvdrl.files.overlay import Overlay
from hvdrl.files.paths import Paths
from hvdrl.files.scope import untouched, within

_LARGEST_INPUT = 256 << 20


def install(patches: Patches, paths: Paths) -> None:
    """For `subprocess` and `os.system`."""

    def system(original: Callable[[Any], int], command: Any) -> int:
        _protect(paths, command, ".")
        if folder := _mirrored(paths, "."):
            command = f"cd {shlex.quote(folder)} || exit\n{_moved(paths, os.fsdecode(command))}"
        return original(command)

    patches.wrap(subprocess.Popen, "__init__", partial(_start, paths))
    patches.wrap_everywhere(os, "system", system)


def _start(
    paths: Paths, original: Callable[..., None], process: Any, /, args: Any, *rest: Any, **given: Any
) -> None:
    is_list = isinstance(args, (list, tuple))
    if is_list and len(args) > 2 and "ffmpeg" in os.path.basename(str(args[0])) and _is_output(*args[-2:]):
        args = [*args[:-1], paths.call(args[-1], "replace", os.fspath)]
    _protect(paths, args, given.get("cwd") or ".")
    if folder := _mirrored(paths, given.get("cwd") or "."):
        given["cwd"] = folder
        args = [args[0], *(_moved(paths, word) for word in args[1:])] if is_list else _moved(paths, args)
    elif given.get("cwd") is not None:
        given["cwd"] = paths.for_reading(given["cwd"])
    elif is_list:
        args = [_own_file(paths, word) for word in args]
    original(process, args, *rest, **given)


def _protect(paths: Paths, command: Any, folder: Any) -> None:
    """Any word may be a path that the program writes. A very large file is copied only behind a `>`."""
    if not paths.links or paths.meant(folder) is None:
        return
    given = list(map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command]))
    words = [*given[1:], *(word for text in given for word in _shell_words(text))]
    for before, word in zip(["", *words], words, strict=False):
        for name in {word, word.rpartition("=")[2], re.sub(r"[^/]*[*?].*", "", word)}:
            if meant := paths.meant(os.path.join(os.fsdecode(folder), name)):
                with untouched():
                    paths.links.protect(meant, math.inf if before.endswith(">") else _LARGEST_INPUT)


def _shell_words(text: str) -> list[str]:
    reader = shlex.shlex(os.path.expandvars(text), posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    with suppress(ValueError):  # It is no shell's text.
        return list(reader)
    return []


def _mirrored(paths: Paths, folder: Any) -> str | None:
    """A library's programs, such as a compiler, stay where they are until the rank has written something."""
    view, meant = paths.view, paths.meant(folder)
    if not isinstance(view, Overlay) or view.alone or meant is None or not within(meant, view.scope.start):
        return None
    frame = next((f for f in user_frames() if package_of(f) not in ("subprocess", "os", "asyncio")), None)
    with untouched(), view.lock:
        for_library = frame and package_of(frame) not in sys.stdlib_module_names and os.path.isdir(view.root)
        if not (frame and in_script(frame)) and not for_library:
            return None
        view.mirror()
        return view.root + meant


def _moved(paths: Paths, word: Any) -> Any:
    """With each absolute path under the starting folder leading into the layer."""
    view = paths.view
    assert isinstance(view, Overlay)
    text, inside = os.fspath(word), f"{view.scope.start}/"
    if not isinstance(text, str) or view.root in text or inside not in text:
        return _own_file(paths, word)
    return text.replace(inside, view.root + inside)


def _own_file(paths: Paths, word: Any) -> Any:
    """A bare word such as `log` is rather a command."""
    is_path = isinstance(word, os.PathLike) or (isinstance(word, str) and ("/" in word or "." in word))
    return paths.for_reading(word) if is_path and os.path.isfile(word) else word


def _is_output(flag: Any, word: Any) -> bool:
    return flag != "-i" and not str(word).startswith("-") and ":" not in str(word)
