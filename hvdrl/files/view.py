"""The file system as one rank sees it. This is rank 0's: the real one, with each change noted in the journal."""

import os
import threading
from collections.abc import Callable
from typing import Literal

from hvdrl.files import intent
from hvdrl.files.journal import ALONE, AT_ONCE, JournalWriter
from hvdrl.files.scope import Scope

Mode = Literal["replace", "append", "update", "create"]
"""How a file is opened: as by "w", "a", "r+" or "x"."""
NO_FOLDER = "/"
"""For a view that keeps no journal and no layer, and lasts as long as its process."""


class View:
    """Every path is absolute, and is the one that the script means. A path that is returned is the one to use."""

    def __init__(self, folder: str, scope: Scope, rounds: Callable[[], int] | None) -> None:
        """`folder` holds the journal and the layers. A child process does not know the count of `rounds`."""
        self.folder, self.scope = folder, scope
        self.alone = False
        """Whether the running code is this rank's private work, as under `main_only`."""
        self.closed = False
        self.lock = threading.RLock()
        self._rounds = rounds

    def leave_to_child(self) -> None:
        self._rounds, self.lock = None, threading.RLock()

    def is_open(self) -> bool:
        """A child may outlast the job."""
        return not self.closed and (self._rounds is not None or os.path.isdir(self.folder))

    def meant(self, path: str) -> str:
        """The script's path, for one that this view has given out."""
        return path

    def read(self, path: str, follow: bool = True) -> str:
        return path

    def write(self, path: str, mode: Mode) -> str:
        return path

    def lend(self, path: str) -> str:
        """For a library that writes a file, or a whole folder, where Python does not see it."""
        return path

    def lent(self, path: str) -> str:
        """For that library to read it."""
        return path

    def make_folder(self, path: str) -> str:
        return path

    def remove(self, path: str, really: Callable[[str], object], kind: str) -> None:
        """`kind` is "file", "folder" for an empty one, or "tree"."""
        really(path)

    def rename(self, source: str, target: str, really: Callable[[str, str], object]) -> None:
        really(source, target)


class Recorder(View):
    """Rank 0's view."""

    def __init__(self, folder: str, scope: Scope, rounds: Callable[[], int] | None) -> None:
        super().__init__(folder, scope, rounds)
        self._journal = JournalWriter(folder)
        self._written: dict[str, int] = {}
        """Since the others last dropped their copies. They do not look at these, so one note of each kind will do."""

    def write(self, path: str, mode: Mode) -> str:
        if self._written.get(path) != (kind := min(self._round(), 0)):
            self._written[path] = kind
            self._note(path, "end" if mode == "append" else "content")
        return path

    def lend(self, path: str) -> str:
        self._note(path, "" if os.path.isdir(path) else "content", tree=True)
        return path

    def make_folder(self, path: str) -> str:
        if not os.path.lexists(path):
            self._note(path)
        return path

    def remove(self, path: str, really: Callable[[str], object], kind: str) -> None:
        self._unlinking(path, deep=kind == "tree")
        really(path)

    def rename(self, source: str, target: str, really: Callable[[str, str], object]) -> None:
        round = self._round()
        for path in self._unlinking(source, deep=True):
            self._journal.note(target + path[len(source) :], round, "name")
        really(source, target)

    def start_over(self) -> None:
        """The other ranks are about to drop their copies."""
        self._written.clear()
        self._journal.drop_images()

    def close(self) -> None:
        self.closed = True
        self._journal.close()

    def _unlinking(self, path: str, deep: bool) -> list[str]:
        inside = os.walk(path) if deep and not os.path.islink(path) else ()
        lost = [path] * os.path.lexists(path)
        lost += [f"{folder}/{name}" for folder, folders, files in inside for name in folders + files]
        round = self._round()
        for each in lost:
            self._written.pop(each, None)
            self._journal.note(each, round, "name")
        return lost

    def _note(self, path: str, loses: str = "", tree: bool = False) -> None:
        self._journal.note(path, self._round(), loses, tree)

    def _round(self) -> int:
        if self.alone:
            return ALONE
        return AT_ONCE if self._rounds is None or intent.is_for_all_to_see() else self._rounds()
