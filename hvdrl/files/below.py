"""What lies below a rank's layer: the disk, less what the rank has removed, and before rank 0's newest changes."""

import math
import os
import time
from collections.abc import Callable

from hvdrl.files.journal import Change, Journal
from hvdrl.files.scope import is_declared, upwards, within

_PATIENCE = 3.0  # A script that asks for longer than this is waiting for rank 0's file.
_SKEW = 5.0  # Between the clocks of a host and its file server.


class Below:
    """Nothing here changes the disk."""

    def __init__(self, journal: Journal, opened: float, round: Callable[[], int | None]) -> None:
        self.journal = journal
        self.moved: dict[str, str | None] = {}
        """The real paths that this rank has removed, or else given another real path's content."""
        self._moved_in: dict[str, int] = {}
        self._removed: set[str] = set()
        self._opened = opened
        self._round = round
        self._asked: dict[str, tuple[int | None, float]] = {}

    def find(self, path: str) -> str | None:
        """Where that path's content is, or None if there is none."""
        top = self._moved_above(path)
        if top is None:
            return self._on_disk(path)
        if (source := self.moved[top]) is None:
            return None
        source += path[len(top) :]
        change = self.ahead(source)
        if change and (change.image or not change.existed):
            return self._on_disk(source)
        moved_too = self.journal.find(top)
        if os.path.lexists(source) and not (moved_too and moved_too.round >= self._moved_in.get(top, 0)):
            return source
        return path if os.path.lexists(path) else None

    def names(self, folder: str) -> list[str]:
        top = self._moved_above(folder)
        source = self.moved[top] if top else None
        folders = [folder, source + folder[len(top) :]] if top and source else [folder]
        names = [name for each in folders if os.path.isdir(each) for name in _listed(each)]
        doubtful = {os.path.basename(path) for path in self.moved if os.path.dirname(path) == folder}
        for each in folders:
            doubtful |= {name for name, c in self.journal.in_folder(each).items() if c.round == self._round()}
        doubtful |= {*names} if top else set()
        sure = [name for name in names if name not in doubtful]
        return sure + [name for name in sorted(doubtful) if self.find(os.path.join(folder, name))]

    def ahead(self, path: str) -> Change | None:
        """Rank 0's change, if this rank may yet come to the line that made it."""
        change = self.journal.find(path)
        if change is None or change.round != self._round() or is_declared(path):
            return None
        if self._asked.get(path, (None,))[0] != change.round:
            self._asked[path] = change.round, time.monotonic()
        return change if time.monotonic() - self._asked[path][1] < _PATIENCE else None

    def reveal(self, path: str) -> None:
        """This rank is about to change the real path itself."""
        self.moved.pop(path, None)
        self._asked[path] = self._round(), -math.inf

    def is_new(self, path: str) -> bool:
        """Whether rank 0 has made this real path in this job. On another host, its age has to tell."""
        if self.journal.exists:
            self.journal.catch_up()
            return path in self.journal.made
        return os.path.lexists(path) and os.lstat(path).st_ctime > self._opened - _SKEW

    def may_be_removed(self, path: str) -> bool:
        """Whether rank 0 may be why the path is missing."""
        top = self._moved_above(path)
        if top and self.moved[top] is None:
            return False
        if (change := self.journal.find(path)) is None:
            return not self.journal.exists
        if change.round == self._round():
            return change.existed
        return change.existed and path not in self._removed

    def is_real_folder(self, path: str) -> bool:
        return not self._moved_above(path) and os.path.isdir(path)

    def hide(self, path: str) -> None:
        self.moved = {known: source for known, source in self.moved.items() if not within(known, path)}
        self.moved[path] = None
        self._removed.add(path)

    def move(self, source: str, target: str) -> None:
        top = self._moved_above(source)
        origin = source if top is None else (self.moved[top] or top) + source[len(top) :]
        inner = {target + k[len(source) :]: v for k, v in self.moved.items() if k.startswith(f"{source}/")}
        self.hide(source)
        self.hide(target)
        self.moved |= {target: origin, **inner}
        self._moved_in[target] = self._round() or 0

    def _on_disk(self, path: str) -> str | None:
        exists = os.path.lexists(path)  # First, since rank 0 notes a change before it makes it.
        if change := self.ahead(path):
            if not change.existed:
                return None
            if change.image and not (os.path.isdir(path) and os.path.isdir(change.image)):
                return change.image
        return path if exists else None

    def _moved_above(self, path: str) -> str | None:
        return next((top for top in upwards(path) if top in self.moved), None) if self.moved else None


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:  # Rank 0 has just removed it.
        return []
