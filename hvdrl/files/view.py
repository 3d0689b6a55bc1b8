"""The file system as one rank sees it. This is rank 0's: the real one, with each change noted in the journal."""

import mmap
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import IO, Any, Literal, Protocol

from hvdrl.base import asked
from hvdrl.base.frames import script_frames
from hvdrl.files.appends import Appends
from hvdrl.files.below import exists
from hvdrl.files.journal import ALONE, AT_ONCE, JournalWriter
from hvdrl.files.scope import Scope

Mode = Literal["replace", "append", "update", "create"]
"""How a file is opened: as by "w", "a", "r+" or "x"."""
CLOSED, MIRRORED = range(2)


class Keeper(Protocol):
    """Is told before a real file loses its bytes."""

    def keep(self, path: str, emptied: bool = False, removed: bool = False) -> None: ...
    def keep_all(self, path: str) -> None: ...
    def moving(self, source: str, target: str) -> None: ...


class Listener(Protocol):
    """Is told of the script's writes, wherever they go."""

    def writing(self, path: str, use: str) -> None: ...
    def has_opened(self, path: str, file: IO[Any], mode: str) -> None: ...


class View:
    """Every path is absolute, and is the one that the script means. A path that is returned is the one to use."""

    def __init__(self, folder: str | None, scope: Scope, rounds: Callable[[], int] | None) -> None:
        """`folder` has what the rank shares with its children. Those do not know the count of `rounds`."""
        self.folder, self.scope = folder, scope
        self.alone = False
        """Whether the running code is this rank's private work, as under `main_only`."""
        self.lock = threading.RLock()
        self.appends = Appends()
        self.keeper: Keeper | None = None
        self.listener: Listener | None = None
        self.written: dict[str, int] = {}
        """The paths since the ranks last met, each with the round of its latest write."""
        self.flags: bytearray | mmap.mmap = bytearray(2)
        if folder:
            with open(f"{folder}/flags", "a+b") as file:
                file.truncate(2)
                self.flags = mmap.mmap(file.fileno(), 2)
        self._rounds = rounds
        self._looked_at: object = None
        self._has_channel = False

    def leave_to_child(self) -> None:
        self._rounds, self.lock, self.appends, self.listener = None, threading.RLock(), Appends(), None

    def meant(self, path: str) -> str:
        """The script's path, for one that this view has given out."""
        return path

    def read(self, path: str, follow: bool = True) -> str:
        return path

    def is_as_on_disk(self, folder: str) -> bool:
        """Whether its listing is the real one."""
        return True

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def differing(self, folder: str) -> list[str]:
        """The names in it that may not stand for the real files."""
        return []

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

    def _round(self) -> int:
        """Of a change. Ranks that talk through a channel of the script's own may be waiting for it."""
        if self.alone or self._rounds is None:
            return ALONE if self.alone else AT_ONCE
        if (moment := (self._rounds(), len(vars(sys.modules["__main__"])))) != self._looked_at:
            self._looked_at, self._has_channel = moment, self._has_channel or _script_has_channel()
            asked.number |= self._has_channel
        return AT_ONCE if self._has_channel else moment[0]


class Recorder(View):
    """Rank 0's view."""

    def __init__(self, folder: str, scope: Scope, rounds: Callable[[], int] | None) -> None:
        super().__init__(folder, scope, rounds)
        self.journal = JournalWriter(folder)
        self.owners: dict[str, str] = {}
        """The files that other ranks have put in place, each with that rank's layer."""
        self._noted: dict[
            str, int
        ] = {}  # The others have their own by now, so one note of each kind will do.

    def write(self, path: str, mode: Mode) -> str:
        round = self.written[path] = self._round()
        if mode == "replace":
            self._give_back(path)
        if self._noted.get(path) != min(round, 0):
            self._noted[path] = min(round, 0)
            self.journal.note(path, round, "end" if mode == "append" else "content")
        return path

    def lend(self, path: str) -> str:
        self.journal.note(path, self._round(), "" if os.path.isdir(path) else "content", tree=True)
        return path

    def make_folder(self, path: str) -> str:
        if not os.path.lexists(path):
            self.written[path] = self._round()
            self.journal.note(path, self._round())
        return path

    def remove(self, path: str, really: Callable[[str], object], kind: str) -> None:
        round = self._round()
        for each in _with_content(path) if kind == "tree" else [path] * exists(path):
            self._lose(each, round, None)
        really(path)

    def rename(self, source: str, target: str, really: Callable[[str, str], object]) -> None:
        round = self._round()
        self._give_back(target)
        for each in _with_content(source):
            self._lose(each, round, moved := target + each[len(source) :])
            self._lose(moved, round, None)
        really(source, target)

    def _lose(self, path: str, round: int, moves_to: str | None) -> None:
        self._noted.pop(path, None)
        self.written[path] = round
        self.journal.note(path, round, "name", moves_to=moves_to)

    def _give_back(self, path: str) -> None:
        """The name was not another rank's own after all. That rank only got to it first."""
        if (layer := self.owners.pop(path, None)) and not self.alone:
            with suppress(FileNotFoundError):
                os.makedirs(os.path.dirname(layer + path), exist_ok=True)
                shutil.move(path, layer + path)


def _with_content(path: str) -> list[str]:
    inside = () if os.path.islink(path) else os.walk(path)
    found = [f"{folder}/{name}" for folder, folders, files in inside for name in folders + files]
    return [path] * os.path.lexists(path) + found


def _script_has_channel() -> bool:
    """Whether it holds Horovod or mpi4py, which have barriers and know the rank."""
    return any(
        str(value.__name__ if type(value) is ModuleType else type(value).__module__).startswith(
            ("horovod", "mpi4py")
        )
        for frame in script_frames()
        for value in list(frame.f_globals.values())
    )
