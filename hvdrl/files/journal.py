"""What rank 0 has changed on the disk, and how each path was before.

Between two collectives rank 0 may be ahead. Another rank that saw its changes would find a folder there that it is
about to make, or number its log file after rank 0's. So until the next collective it is shown the earlier state.
"""

import marshal
import os
import posix
import shutil
import stat
from contextlib import suppress
from typing import NamedTuple

AT_ONCE = -1
"""The round of a change that the other ranks are to see without waiting for a collective."""
ALONE = -2
"""Likewise, for one that no other rank will make."""

SMALL = 4 << 20
"""Up to this size, a file is copied where that makes a view exact."""
_IMAGES_PER_ROUND, _BYTES_PER_ROUND = 256, 32 << 20
_NONE: dict[str, "Change"] = {}


class Change(NamedTuple):
    """One entry of the journal."""

    path: str
    round: int
    """How many collectives came before it."""
    existed: bool
    size: int | None
    """Of the file that was appended to."""
    image: str | None
    """Where the earlier content is, if that is known."""
    tree: bool
    """Whether all that lies under the path counts as changed too."""


class JournalWriter:
    """On rank 0, and in its children."""

    def __init__(self, folder: str) -> None:
        self._images = f"{folder}/images"
        self._descriptor = os.open(f"{folder}/journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._round = self._count = self._copied = 0

    def note(
        self, path: str, round: int, loses: str = "", tree: bool = False, moves_to: str | None = None
    ) -> None:
        """Before the change. The file `loses` its "end" to an append, its "content", or its "name"."""
        try:
            found = posix.lstat(path)
        except OSError:
            found = None
        image = self._keep(path, found, round, loses) or moves_to if found and loses and round >= 0 else None
        size = found.st_size if found and loses == "end" else None
        entry = marshal.dumps((path, round, found is not None, size, image, tree))
        os.write(self._descriptor, len(entry).to_bytes(2, "big") + entry)

    def drop_images(self) -> None:
        """After a collective. One may be a link that keeps a large file's space in use."""
        if self._count:
            shutil.rmtree(self._images, ignore_errors=True)
        self._count = self._copied = 0

    def close(self) -> None:
        os.close(self._descriptor)

    def _keep(self, path: str, found: os.stat_result, round: int, loses: str) -> str | None:
        if round != self._round:
            self.drop_images()
            self._round = round
        self._count += 1
        if self._count > _IMAGES_PER_ROUND:
            return None
        image = f"{self._images}/{self._count}"
        with suppress(OSError):  # The other ranks then see the disk as it is.
            os.makedirs(self._images, exist_ok=True)
            if stat.S_ISDIR(found.st_mode):
                os.mkdir(image)
            elif stat.S_ISREG(found.st_mode) and found.st_size <= min(SMALL, _BYTES_PER_ROUND - self._copied):
                self._copied += found.st_size
                shutil.copy2(path, image)
            elif loses == "name":
                os.link(path, image, follow_symlinks=False)
        return image if os.path.lexists(image) else None


class Journal:
    """Reads it. On another host than rank 0's there is none, and this stays empty."""

    def __init__(self, folder: str) -> None:
        path = f"{folder}/journal"
        self.folder, self.exists = folder, os.path.exists(path)
        self.made: set[str] = set()
        """The paths that rank 0 has created as another rank may too."""
        self.trees: set[str] = set()
        self._descriptor = os.open(path if self.exists else os.devnull, os.O_RDONLY)
        self._offset = 0
        self._folders: dict[str, dict[str, Change]] = {}

    def find(self, path: str) -> Change | None:
        """The first change of the latest round that has one."""
        folder, _, name = path.rpartition("/")
        return self.in_folder(folder).get(name)

    def in_folder(self, folder: str) -> dict[str, Change]:
        while len(data := os.pread(self._descriptor, 1 << 14, self._offset)) > 2 and self._add(data):
            pass
        return self._folders.get(folder, _NONE)

    def close(self) -> None:
        os.close(self._descriptor)

    def _add(self, data: bytes) -> bool:
        """Returns whether there was a whole entry."""
        start, offset = 0, self._offset
        while (end := start + 2 + int.from_bytes(data[start : start + 2], "big")) <= len(data):
            change, start = Change._make(marshal.loads(data[start + 2 : end])), end
            folder, _, name = change.path.rpartition("/")
            known = self._folders.setdefault(folder, {})
            if name not in known or known[name].round != change.round:
                known[name] = change
            if not change.existed and change.round != ALONE:
                self.made.add(change.path)
            if change.tree:
                self.trees.add(change.path)
        self._offset = offset + start
        return start > 0
