"""A trial's working folder: links to what the sweep's starting folder holds, each replaced by a copy when written.

Every program can read through a link, so a trial finds its data, modules and settings as the script would. A shell or
compiled code also writes through one, unseen. So whatever is cheap to copy is copied at the start, and the copies that
stay unchanged are removed at the end.
"""

import ctypes
import fcntl
import json
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hvdrl.files.scope import upwards, within

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MOST_ENTRIES, _MOST_BYTES = 500, 64 << 20
_TOOLS = (".git", "__pycache__", "mlruns", "site-packages")
_MARKS = ("pyvenv.cfg", "conda-meta", "sweep.json")


@dataclass
class Links:
    """Every path is absolute. A link is known by its target, which is the same path under `source`."""

    root: str
    source: str
    _protected: set[str] = field(default_factory=set, init=False)

    @property
    def elsewhere(self) -> str:
        """The file that lists what the trial has overwritten outside its folder."""
        return os.path.join(os.path.dirname(self.root), ".elsewhere")

    def lay(self, but: str | None = None) -> None:
        """`but` is the sweep's own folder, which a search of all files would otherwise enter without end."""
        os.makedirs(self.root, exist_ok=True)
        self.clear()  # An earlier launch may have been killed.
        for folder, _, _ in os.walk(self.root):
            if os.path.isdir(self._original(folder)):
                self._fill(folder, folder)
        if but and within(but, self.source):
            self.detach(os.path.dirname(hidden := os.path.join(self.root, os.path.relpath(but, self.source))))
            if self._is_link(hidden):
                os.unlink(hidden)
        self._copy_cheap(self.root)

    def protect(self, path: str, most_bytes: float) -> None:
        """For a path that a program is given, and may write."""
        if not within(path, self.root) or path == self.root:
            return
        if any(map(self._is_a_tools, (each for each in upwards(path) if len(each) > len(self.root)))):
            return
        is_large = os.path.isfile(path) and os.path.getsize(path) > most_bytes
        self.detach(os.path.dirname(path) if is_large else path)
        if os.path.isdir(path) and not os.path.islink(path) and path not in self._protected:
            self._protected.add(path)
            self._copy_cheap(path)

    def clear(self) -> None:
        """Leave only what the trial has made."""
        with suppress(FileNotFoundError):
            with open(self._copies, "rb") as listed:
                copies = [json.loads(line) for line in listed if line.endswith(b"\n")]
            for name, stamp in copies:
                with suppress(OSError):
                    if _stamp(path := os.path.join(self.root, name)) == stamp:
                        os.unlink(path)
            os.unlink(self._copies)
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

    @property
    def _copies(self) -> str:
        return os.path.join(os.path.dirname(self.root), ".copies")

    def _copy_cheap(self, top: str) -> None:
        """The nearest folders first, and then their smallest files."""
        folders, files, entries, room = deque([top]), [], 0, _MOST_BYTES
        while folders:
            for entry in sorted(os.scandir(folders.popleft()), key=lambda entry: entry.name):
                with suppress(OSError):  # What cannot be read stays a link.
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif not self._is_link(entry.path) or self._is_a_tools(entry.path):
                        continue
                    elif entry.is_file():
                        files.append((entry.stat().st_size, entry.path))
                    elif entry.name.startswith("."):  # Rather a cache, which would take all the room.
                        continue
                    elif entries + (count := len(os.listdir(entry.path)) + 1) <= _MOST_ENTRIES:
                        entries += count
                        self._replace(entry.path)
                        folders.append(entry.path)
        for size, path in sorted(files)[:_MOST_ENTRIES]:
            with suppress(PermissionError, FileNotFoundError):
                if size <= room and not _is_shared(path):
                    room -= size
                    self._replace(path)

    def _is_a_tools(self, path: str) -> bool:
        """A repository, an environment or a sweep: those work only where they are."""
        return os.path.basename(path) in _TOOLS or any(os.path.exists(f"{path}/{mark}") for mark in _MARKS)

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
                with open(self._copies, "ab") as listed:
                    listed.write(
                        json.dumps([os.path.relpath(link, self.root), _stamp(link)]).encode() + b"\n"
                    )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with open(os.path.join(os.path.dirname(self.root), ".lock"), "ab") as lock:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _stamp(path: str) -> list[int]:
    found = os.lstat(path)
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _is_shared(path: str) -> bool:
    """Modules find their neighbours by their real path, and a database, such as MLflow's, may be in use."""
    with open(path, "rb") as file:
        return (
            path.endswith((".py", ".so", "-journal", "-wal", "-shm")) or file.read(15) == b"SQLite format 3"
        )


def _exchange(folder: str, link: str) -> None:
    rename = ctypes.CDLL(None).renameat2
    if rename(_AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE) == 0:
        os.unlink(folder)
    else:  # Network file systems cannot exchange.
        os.unlink(link)
        os.rename(folder, link)
