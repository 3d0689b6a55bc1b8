"""A rank's layer: a folder that mirrors the real paths, and holds what the rank has written.

It also holds placeholders for real files: links to them, and copies that nothing has changed. Each shows on the disk
that it is one, so that all of the rank's processes can tell.
"""

import errno
import filecmp
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress

from hvdrl.files import holders
from hvdrl.files.below import exists
from hvdrl.files.journal import SMALL
from hvdrl.files.scope import within

_BILLION = 10**9


class Layer:
    """The folder `root`, which holds a path of the script's at `root + path`."""

    def __init__(self, aside: str, start: str) -> None:
        """What has no other place ends up in `aside`, under its path from `start`."""
        self.aside, self.root = aside, f"{aside}-view"
        self.kept: list[str] = []
        self._start = start

    def copy_in(self, path: str, source: str) -> None:
        """As a placeholder. The nanoseconds of its time say so, until something writes to it or renames it."""
        shutil.copy2(source, own := self.root + path)
        os.utime(own, ns=(0, os.stat(own).st_mtime_ns // _BILLION * _BILLION + _mark(path)))

    def is_placeholder(self, path: str) -> bool:
        if os.path.islink(own := self.root + path):
            return os.readlink(own) == path
        return os.stat(own).st_mtime_ns % _BILLION == _mark(path)

    def walk(self, top: str = "") -> Iterator[tuple[str, bool]]:
        """Each path, and whether it is a folder. A folder comes after what it holds."""
        if not os.path.isdir(self.root + top) or os.path.islink(self.root + top):
            yield from [(top, False)] * exists(self.root + top)
            return
        with suppress(FileNotFoundError):  # A child of the rank has removed it.
            for name in os.listdir(self.root + top):
                yield from self.walk(f"{top}/{name}")
        yield from [(top, True)] * bool(top)

    def is_copy(self, path: str, of_lines: bool = False) -> bool:
        """Whether the real file has all that this one has."""
        own = self.root + path
        if self.is_placeholder(path):
            return True
        if os.path.islink(own):
            return os.path.islink(path) and os.readlink(own) == os.readlink(path)
        if not (os.path.isfile(own) and os.path.getsize(own)):  # Empty, or a pipe or a socket.
            return True
        if of_lines and os.path.isfile(path):
            with open(own, "rb") as ours, open(path, "rb") as real:
                return set(ours) <= set(real)
        filecmp.clear_cache()
        return os.path.isfile(path) and filecmp.cmp(own, path, shallow=False)

    def share_space(self, path: str) -> None:
        """With rank 0's file, if this is a large copy of it, such as a checkpoint."""
        with suppress(OSError):  # It has gone, or is on another file system.
            found = os.lstat(own := self.root + path)
            if (
                found.st_size > SMALL
                and found.st_nlink == 1
                and self.is_copy(path)
                and own not in holders.held(own)
            ):
                os.link(path, link := f"{self.root}.link")
                os.replace(link, own)

    def put_in_place(self, path: str) -> None:
        if os.path.isdir(own := self.root + path) and not os.path.islink(own):
            os.makedirs(path, exist_ok=True)
        else:
            move(own, path if os.path.islink(own) else os.path.realpath(path))

    def retire(self, path: str, of_lines: bool = False) -> None:
        """Take a file out of the rank's view. Unless it is a copy, it is kept."""
        with suppress(FileNotFoundError):
            if self.is_copy(path, of_lines):
                os.unlink(self.root + path)
            else:
                move(self.root + path, unused(self.place_aside(path)))
                self.kept.append(path)

    def place_aside(self, path: str) -> str:
        return self.aside + (
            path.removeprefix(self._start.rstrip("/")) if within(path, self._start) else path
        )


def move(source: str, target: str) -> None:
    """This process's handles on it go along."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copy2(source, partial := f"{target}.hvdrl-{os.getpid()}", follow_symlinks=False)
        os.replace(partial, target)
        holders.redirect(source, target)
        os.unlink(source)


def unused(path: str) -> str:
    """The path, with a number after it if it is taken."""
    number, found = 1, path
    while exists(found):
        number += 1
        found = f"{path}.{number}"
    return found


def _mark(path: str) -> int:
    return zlib.crc32(os.fsencode(path)) % (_BILLION - 1) + 1
