"""The view of a rank above 0: what it writes goes to its layer, a private folder that mirrors the real paths.

The layer is on disk, so the rank's children share it, and it outlasts a rank that is killed.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from hvdrl.base.messages import log
from hvdrl.files import intent, scope
from hvdrl.files.below import Below
from hvdrl.files.journal import SMALL, Journal
from hvdrl.files.view import Mode, View


@dataclass
class Notes:
    """What the rank knows of the paths in its layer, beyond what the disk shows."""

    shares: set[str] = field(default_factory=set)
    """Written as this rank's own work, and so never taken for a copy of another's."""
    extended: set[str] = field(default_factory=set)
    """Copied from below, which would be slow to do again after each check."""
    mine: set[str] = field(default_factory=set)
    """Real files that this rank has written or put in place."""
    copies: set[str] = field(default_factory=set)
    """Found to be rank 0's too."""
    born: dict[str, float] = field(default_factory=dict)
    """What this rank has made as a new folder or file, and when."""
    pending: bool = False
    """Whether the layer may hold something that the other ranks need."""


class Overlay(View):
    """A rank reads back, lists, renames and removes what it wrote, and waits for nobody."""

    def __init__(
        self,
        folder: str,
        covered: scope.Scope,
        rounds: Callable[[], int] | None,
        numbers: Collection[int],
        root: str,
        opened: float,
    ) -> None:
        """`numbers` are the rank's, in the job and on its host. `root` is the layer."""
        super().__init__(folder, covered, rounds)
        self.numbers, self.root, self.opened = numbers, root, opened
        self.notes = Notes()
        self.below = Below(Journal(folder), opened, lambda: self._rounds() if self._rounds else None)
        self.has_links = False
        self._lent: set[str] = set()

    def is_open(self) -> bool:
        return not self.closed and (self._rounds is not None or os.path.isdir(self.root))

    def meant(self, path: str) -> str:
        return path[len(self.root) :] or "/" if scope.within(path, self.root) else path

    def read(self, path: str, follow: bool = True) -> str:
        path = self._followed(path, follow)
        own = self.root + path
        if not os.path.lexists(own):
            return self.below.find(path) or own
        if os.path.isdir(own) and not os.path.islink(own) and self.below.find(path) == path:
            return path
        return own

    def names(self, folder: str) -> list[str]:
        """Raises as `os.listdir` does."""
        folder = self._followed(folder, True)
        # Twice, since rank 0 may be removing it.
        if not os.path.isdir(self.read(folder)) and not os.path.isdir(found := self.read(folder)):
            raise _error(errno.ENOTDIR if os.path.lexists(found) else errno.ENOENT, folder)
        own = os.listdir(self.root + folder) if os.path.isdir(self.root + folder) else []
        return list(dict.fromkeys(self.below.names(folder) + own))

    def write(self, path: str, mode: Mode) -> str:
        path = self._followed(path, mode != "create")
        own = self.root + path
        if self._goes_to_disk(path, appends=mode == "append"):
            return path
        if os.path.lexists(own):
            return own
        lower = self.below.find(path)
        if mode == "update" and lower == path and self._is_mine(path):
            return path  # A handle on it may be open.
        if lower and mode == "create":
            self._require_new(path)
        elif lower and os.path.exists(lower) and not os.path.isfile(lower):  # A pipe, a device or a folder.
            return lower
        self._make_room(path)
        if mode == "create":
            self.notes.born[path] = time.time()
        elif lower and mode != "replace":
            self._copy_up(path, lower)
        return own

    def lend(self, path: str) -> str:
        if self._goes_to_disk(path, appends=False):
            return path
        os.makedirs(os.path.dirname(self.root + path), exist_ok=True)
        self._lent.add(path)
        self.notes.pending = True
        return self.root + path

    def lent(self, path: str) -> str:
        return (
            self.root + path if path in self._lent and os.path.exists(self.root + path) else self.read(path)
        )

    def make_folder(self, path: str) -> str:
        path = self._followed(path, False)
        if self._goes_to_disk(path, appends=False, folder=True):
            return path
        if self.below.find(path):
            self._require_new(path)
        self._make_room(path)
        self.notes.born.setdefault(path, time.time())
        return self.root + path

    def remove(self, path: str, really: Callable[[str], object], kind: str) -> None:
        path = self._followed(path, False)
        own, lower = self.root + path, self.below.find(path)
        in_layer = os.path.lexists(own)
        if kind == "folder" and (in_layer or lower) and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        if in_layer:
            really(own)
        elif not lower and not self.below.may_be_removed(path):
            raise _error(errno.ENOENT, path)
        self._forget(path, kind != "file")
        if lower == path and self._may_change(path, in_layer):
            really(path)
        elif lower or not in_layer or self.below.journal.find(path):
            self.below.hide(path)

    def rename(self, source: str, target: str, really: Callable[[str, str], object]) -> None:
        source, target = self._followed(source, False), self._followed(target, False)
        own, lower = self.root + source, self.below.find(source)
        in_layer = os.path.lexists(own)
        if not in_layer and not lower and not self.below.may_be_removed(source):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        self._forget(source, os.path.isdir(own if in_layer else lower or ""))
        if not in_layer and lower == source and self._may_change(source, False):
            if self._goes_to_disk(target, appends=True):
                really(source, target)
                return
            self._make_room(target)
            shutil.move(source, self.root + target)
            return
        self._make_room(target)
        self.notes.born[target] = time.time()
        if self._intent(target).share:
            self.notes.shares.add(target)
        if not in_layer and lower and os.path.isfile(lower) and os.path.getsize(lower) <= SMALL:
            in_layer = self._try_copy_up(source, lower)
        if in_layer:
            really(own, self.root + target)
        elif os.path.isfile(self.root + target):
            os.unlink(self.root + target)
        if not in_layer or (lower and os.path.isdir(lower)):
            self.below.move(source, target)
        elif lower or self.below.journal.find(source):
            self.below.hide(source)

    def _forget(self, path: str, is_folder: bool) -> None:
        notes = self.notes
        for known in [*notes.born, *notes.copies] if is_folder else [path]:
            if scope.within(known, path):
                notes.born.pop(known, None)
                notes.copies.discard(known)

    def _followed(self, path: str, last: bool) -> str:
        """A link in the layer leads to a path of the script's, which may be below it."""
        if not self.has_links:
            return path
        folder, name = (path, "") if last else os.path.split(path)
        return os.path.join(self.meant(os.path.realpath(self.root + folder)), name).rstrip("/") or "/"

    def _intent(self, path: str) -> intent.Intent:
        if self.alone or scope.is_declared(path):
            return intent.Intent(guarded=True)
        return intent.of_write(path.removeprefix(self.scope.start), self.numbers)

    def _goes_to_disk(self, path: str, appends: bool, folder: bool = False) -> bool:
        """Lines that ranks append for their shares of some work belong in one file."""
        meant = self._intent(path)
        if not (meant.guarded or meant.share):
            return False
        own = self.root + path
        direct = (meant.guarded or appends) and self.below.is_real_folder(os.path.dirname(path))
        if direct and os.path.lexists(own):
            direct = (
                os.path.isfile(own) and path not in self.notes.shares and bool(self.below.journal.find(path))
            )
            if direct:
                os.unlink(own)
        if direct:
            if path not in self.notes.mine:
                log.debug("files: %s is taken for this rank's own, and is written in place", path)
            self.below.reveal(path)
            self.notes.mine.add(path)
        elif not folder:
            self.notes.shares.add(path)
        return direct

    def _is_mine(self, path: str) -> bool:
        return path in self.notes.mine and not os.path.isdir(path) and not self.below.journal.find(path)

    def _may_change(self, path: str, in_layer: bool) -> bool:
        """Whether this rank is the one to remove or rename a real file."""
        if self._is_mine(path):
            return self.below.journal.exists
        meant = self._intent(path)
        return meant.guarded or (meant.share and not in_layer and not self.below.ahead(path))

    def _require_new(self, path: str) -> None:
        """It is no error to make what rank 0 has just made from the same line."""
        if path in self.notes.born or path in self.notes.copies or not self.below.is_new(path):
            raise _error(errno.EEXIST, path)

    def _make_room(self, path: str) -> None:
        folder = os.path.dirname(path)
        if not os.path.isdir(self.root + folder):
            if not os.path.isdir(self.read(folder)) and not self.below.is_real_folder(folder):
                raise _error(errno.ENOENT, path)
            os.makedirs(self.root + folder, exist_ok=True)
        self.notes.pending = self.notes.pending or path not in self.notes.copies

    def _try_copy_up(self, path: str, lower: str) -> bool:
        """Rank 0 may move the file away at any moment."""
        os.makedirs(os.path.dirname(self.root + path), exist_ok=True)
        with suppress(FileNotFoundError):
            self._copy_up(path, lower)
        return os.path.exists(self.root + path)

    def _copy_up(self, path: str, lower: str) -> None:
        own = self.root + path
        shutil.copyfile(lower, own)
        if change := self.below.ahead(path):  # Rank 0 may have begun to write during the copy.
            if change.image:
                shutil.copyfile(change.image, own)
            elif change.size is not None or not change.existed:
                os.truncate(own, min(change.size or 0, os.path.getsize(own)))
        self.notes.extended.add(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
