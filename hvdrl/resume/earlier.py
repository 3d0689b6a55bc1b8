"""Keeps each file of an earlier launch that this one is about to overwrite, cut or remove."""

import os
import shutil
from contextlib import suppress

from hvdrl.files.scope import untouched, within

_BLOCK = 1 << 20


class Earlier:
    """A rank's child processes have copies of it."""

    def __init__(self, folder: str | None, start: str) -> None:
        """They are kept in `folder`, under their paths from `start`. A job's first launch has no such folder."""
        self.folder = folder
        self.touched: set[str] = set()
        """The paths that no longer hold anything of an earlier launch's that is not kept."""
        self._start = start.rstrip("/")
        self._kept: set[str] = set()

    def place(self, path: str) -> str:
        return f"{self.folder}{path.removeprefix(self._start) if within(path, self._start) else path}"

    @untouched()
    def keep(self, path: str, emptied: bool = False, removed: bool = False) -> None:
        """A file that is about to be `emptied` or `removed` need not be copied."""
        if path in self.touched or self.folder is None or (removed and os.path.islink(path)):
            self.touched.add(path)
            return
        real, place = os.path.realpath(path), self.place(path)
        if os.path.isfile(real) and os.path.getsize(real) and not within(real, os.path.dirname(self.folder)):
            os.makedirs(os.path.dirname(place), exist_ok=True)
            self._kept.add(path)
            if not os.path.exists(place) and not ((emptied or removed) and _link(real, place, emptied)):
                shutil.copy2(real, partial := f"{place}.{os.getpid()}")
                os.replace(partial, place)
        self.touched.add(path)

    @untouched()
    def keep_all(self, path: str) -> None:
        """This file or folder is about to be removed."""
        inside = () if self.folder is None or os.path.islink(path) else os.walk(path)
        for each in [path, *(f"{folder}/{name}" for folder, _, names in inside for name in names)]:
            self.keep(each, removed=True)

    def moving(self, source: str, target: str) -> None:
        self.keep(target, removed=True)
        if source not in self.touched and not os.path.exists(self.place(target)):
            self.touched.discard(target)

    @untouched()
    def put_back(self, path: str) -> None:
        if path in self._kept:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(self.place(path), path)

    @untouched()
    def settle(self) -> list[str]:
        """Drop those whose bytes are all in their files again. Returns the others."""
        for path in list(self._kept):
            with suppress(OSError):
                if starts_with(path, place := self.place(path)):
                    self._kept.discard(path)
                    os.unlink(place)
                    os.removedirs(os.path.dirname(place))
        return sorted(self._kept)


def starts_with(path: str, other: str) -> bool:
    """Whether the first file begins with all of the other."""
    with open(path, "rb") as whole, open(other, "rb") as start:
        while block := start.read(_BLOCK):
            if whole.read(len(block)) != block:
                return False
    return True


def _link(path: str, place: str, emptied: bool) -> bool:
    """An `emptied` file leaves an empty one with its permissions. Returns whether it could be done."""
    found = os.stat(path)
    if emptied and found.st_nlink > 1:  # Its other names are to see the new content.
        return False
    try:
        os.link(path, place)
    except OSError:
        return False
    if emptied:
        os.unlink(path)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        shutil.copymode(place, path)
    return True
