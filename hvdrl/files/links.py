"""A trial's working folder: links to what the sweep's starting folder holds, each replaced by a copy when written.

Every program can read through a link, so a trial finds its data, modules and settings as the script would.
"""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hvdrl.files.scope import upwards, within

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass
class Links:
    """Every path is absolute. A link is known by its target, which is the same path under `source`."""

    root: str
    source: str

    @property
    def elsewhere(self) -> str:
        """The file that lists what the trial has overwritten outside its folder."""
        return os.path.join(os.path.dirname(self.root), ".elsewhere")

    def lay(self, but: str | None = None) -> None:
        """`but` is the sweep's own folder, which a search of all files would otherwise enter without end."""
        os.makedirs(self.root, exist_ok=True)
        for folder, _, _ in os.walk(self.root):  # An earlier launch may have left some.
            if os.path.isdir(self._original(folder)):
                self._fill(folder, folder)
        if but and within(but, self.source):
            self.detach(os.path.dirname(hidden := os.path.join(self.root, os.path.relpath(but, self.source))))
            if self._is_link(hidden):
                os.unlink(hidden)

    def clear(self) -> None:
        """Leave only what the trial has made."""
        for folder, folders, files in os.walk(self.root, topdown=False):
            for path in (os.path.join(folder, name) for name in folders + files):
                if self._is_link(path):
                    os.unlink(path)
                elif os.path.isdir(self._original(path)):
                    with suppress(OSError):  # It is not empty.
                        os.rmdir(path)

    def detach(self, path: str, deep: bool = False) -> None:
        """Make the path the trial's own. A folder's content stays linked, unless this is `deep`."""
        if path == self.root or not within(path, self.root):
            return
        for each in reversed([each for each in upwards(path) if len(each) > len(self.root)]):
            if self._is_link(each):
                self._replace(each)
        if deep and os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                self.detach(os.path.join(path, name), deep)

    def note_overwrite(self, path: str) -> None:
        if not within(path, os.path.dirname(self.root)):
            with open(self.elsewhere, "ab") as listed:
                listed.write(os.fsencode(path) + b"\0")

    def _original(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.source, os.path.relpath(path, self.root)))

    def _is_link(self, path: str) -> bool:
        return os.path.islink(path) and os.readlink(path) == self._original(path)

    def _fill(self, folder: str, meant: str) -> None:
        original = self._original(meant)
        for name in set(os.listdir(original)) - set(os.listdir(folder)):
            os.symlink(os.path.join(original, name), os.path.join(folder, name))

    def _replace(self, link: str) -> None:
        """In one move, since another rank may be reading it."""
        with self._turn():
            if not self._is_link(link):
                return
            draft = os.path.join(os.path.dirname(self.root), f".draft-{os.urandom(6).hex()}")
            if os.path.isdir(link):
                os.mkdir(draft)
                self._fill(draft, link)
                _exchange(draft, link)
            elif os.path.isfile(link):
                shutil.copy2(link, draft)
                os.replace(draft, link)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with open(os.path.join(os.path.dirname(self.root), ".lock"), "ab") as lock:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _exchange(folder: str, link: str) -> None:
    rename = ctypes.CDLL(None).renameat2
    if rename(_AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE) == 0:
        os.unlink(folder)
    else:  # Network file systems cannot exchange.
        os.unlink(link)
        os.rename(folder, link)
