"""What lies below a rank's layer: the disk, less what the rank has removed, and before rank 0's newest changes."""

import os
import posix
import time
from collections.abc import Callable

from hvdrl.base import asked
from hvdrl.files.journal import Change, Journal
from hvdrl.files.scope import is_declared, upwards

_PATIENCE = 3.0  # A script that asks for longer than this is waiting for rank 0's file.
_SKEW = 5.0  # Between the clocks of a host and its file server.


def exists(path: str) -> bool:
    """As `os.path.lexists`, on the real disk and in a fifth of the time."""
    return posix.access(path, os.F_OK, follow_symlinks=False)


class Below:
    """Nothing here changes the disk."""

    def __init__(self, journal: Journal, opened: float, round: Callable[[], int | None]) -> None:
        self.journal, self.opened = journal, opened
        self.hidden: dict[str, set[str]] = {}
        """By folder, the real names that this rank has removed."""
        self._hidden_folders: set[str] = set()
        self._round = round
        self._asked: dict[str, tuple[int | None, float]] = {}

    def find(self, path: str, only_noted: bool = False) -> str | None:
        """Where that path's content is, or None if there is none."""
        if self.hidden and self.is_hidden(path):
            return None
        found = exists(path)  # First, since rank 0 notes a change before it makes it.
        if (change := self.journal.find(path)) is None:
            return path if found and not only_noted else None
        if self.is_ahead(change, patient=True):
            if not change.existed:
                return None
            if (
                change.image
                and exists(change.image)
                and not (found and os.path.isdir(path) and os.path.isdir(change.image))
            ):
                return change.image
        return path if found else None

    def names(self, folder: str) -> list[str]:
        if self.hidden and self.is_hidden(folder):
            return []
        try:
            names = dict.fromkeys(posix.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):  # Rank 0 has just removed it.
            names = {}
        for name, change in self.journal.in_folder(folder).items():
            if self.is_ahead(change, patient=asked.number or asked.main):
                names.setdefault(name) if change.existed else names.pop(name, None)
        hidden = self.hidden.get(folder, ())
        return [name for name in names if name not in hidden]

    def is_as_on_disk(self, folder: str) -> bool:
        is_changed = self.journal.in_folder(folder) or self.journal.find(folder)
        return not (is_changed or (self.hidden and (folder in self.hidden or self.is_hidden(folder))))

    def is_ahead(self, change: Change, patient: bool) -> bool:
        """Whether this rank may yet come to the line that made it. If it is `patient`, that ends after a while."""
        if change.round != self._round() or is_declared(change.path):
            return False
        if not patient:
            return True
        if self._asked.get(change.path, (None,))[0] != change.round:
            self._asked[change.path] = change.round, time.monotonic()
        return time.monotonic() - self._asked[change.path][1] < _PATIENCE

    def is_new(self, path: str) -> bool:
        """Whether rank 0 has made this real path in this job. On another host, its age has to tell."""
        if self.journal.exists:
            change = self.journal.find(path)
            was_there = change and change.existed and self.is_ahead(change, patient=False)
            return path in self.journal.made and not was_there
        return exists(path) and posix.lstat(path).st_ctime > self.opened - _SKEW

    def may_be_removed(self, path: str) -> bool:
        """Whether rank 0 may be why the path is missing."""
        change = self.journal.find(path)
        return not self.is_hidden(path) and (change.existed if change else not self.journal.exists)

    def is_hidden(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if name in self.hidden.get(folder, ()):
            return True
        return bool(self._hidden_folders) and not self._hidden_folders.isdisjoint(upwards(folder))

    def hide(self, path: str, is_folder: bool) -> None:
        folder, _, name = path.rpartition("/")
        self.hidden.setdefault(folder, set()).add(name)
        if is_folder:
            self._hidden_folders.add(path)

    def reveal(self, path: str) -> None:
        """From now on this rank sees the real path."""
        folder, _, name = path.rpartition("/")
        self.hidden.get(folder, set()).discard(name)
        if not self.hidden.get(folder, True):
            del self.hidden[folder]
        self._hidden_folders.discard(path)
