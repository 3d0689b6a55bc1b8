"""The files that a loop writes. After a resume they are as they were at the checkpoint.

A checkpoint holds the content of each log: a file that the loop appends to, or writes through a handle that stays open.
Of a file that the loop replaces, such as a best model, it holds only the name.
"""

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from hvdrl.base.messages import log
from hvdrl.files.scope import untouched
from hvdrl.resume.earlier import Earlier


class Writes:
    """Hears of a job's writes from the rank's view of the files."""

    def __init__(self) -> None:
        self.earlier = Earlier(None, "")
        self.handles: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
        self.opened: set[str] = set()
        self.of_workers: set[str] = set()
        self.loop: Logs | None = None

    def writing(self, path: str, use: str) -> None:
        """Before anything is opened."""
        if self.loop:
            self.loop.writing(path, use)

    def has_opened(self, path: str, file: IO[Any], mode: str) -> None:
        if "r" not in mode:
            self.handles[file] = path
            self.opened.add(path)
            if self.loop and "a" in mode:
                self.loop.appends_to(path, os.fstat(file.fileno()).st_size)

    def open_files(self) -> Iterator[tuple[str, IO[Any]]]:
        """Each is flushed."""
        for file, path in list(self.handles.items()):
            with suppress(OSError, ValueError):  # The script hears of that as it closes the file.
                if not file.closed:
                    file.flush()
                    yield path, file


class Logs:
    """One loop's, on one rank."""

    def __init__(self, writes: Writes, journal: Path | None) -> None:
        """The `journal` says how long each log was before any launch of this loop added to it. Rank 0 has it."""
        self._writes, self._journal, self._start = writes, journal, os.getcwd()
        self._logs: set[str] = set(writes.of_workers)
        self._replaced: set[str] = set()
        self._waiting: dict[str, np.ndarray] = {}  # The content of logs that this launch has yet to open.
        self._lengths = dict(map(self._parse, reversed(_lines(journal))))
        self._idle = self._positions()

    def begin(self) -> None:
        self._idle, self._writes.loop = self._positions(), self

    def end(self) -> None:
        if self._writes.loop is self:
            self._writes.loop = None
            self.look(flush=True)

    def writing(self, path: str, use: str) -> None:
        if (content := self._waiting.pop(path, None)) is not None and use == "append":
            self._put(path, content)
        if use in ("replace", "create"):
            self._replaced.add(path)

    def appends_to(self, path: str, length: int) -> None:
        self._logs.add(path)
        if self._journal and path not in self._lengths:
            self._lengths[path] = length
            with untouched(), suppress(FileNotFoundError), self._journal.open("a") as file:
                print(json.dumps([self._name(path), length]), file=file)

    def look(self, flush: bool = False) -> None:
        """Whether the loop has written through a handle that is older than it."""
        for _ in self._writes.open_files() if flush else ():
            pass
        for file, (path, position, length) in list(self._idle.items()):
            if file.closed or _position(file) != position:
                del self._idle[file]
                if os.path.isfile(path) and os.path.getsize(path) > length:
                    self.appends_to(path, length)

    def state_dict(self) -> dict[str, Any]:
        self.look(flush=True)
        self._logs |= {path for path, file in self._writes.open_files() if file not in self._idle}
        logs = {
            path: np.fromfile(path, np.uint8) for path in self._logs if os.path.isfile(path)
        } | self._waiting
        return {
            "logs": {self._name(path): content for path, content in logs.items()},
            "replaced": sorted(map(self._name, self._replaced - logs.keys())),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint may be a stranger's, so it never writes a file that the script has not."""
        writes, logs = self._writes, {self._path(name): content for name, content in state["logs"].items()}
        for path in map(self._path, state["replaced"]):
            writes.earlier.put_back(path)
            self._replaced.add(path)
        for path, content in logs.items():
            is_opened = path in writes.opened or path in writes.of_workers
            if is_opened or (self._journal and self._has_had(path, content)):
                self._put(path, content)
            else:
                self._waiting[path] = content
        for path in self._lengths.keys() - logs.keys() - self._replaced - writes.earlier.touched:
            self._cut(path, self._lengths[path])

    def _put(self, path: str, content: np.ndarray) -> None:
        log.debug("checkpoints: %s goes back to its %d bytes", path, len(content))
        handles = [file for own, file in self._writes.open_files() if own == path]
        self._keep(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(content.data)
            file.truncate()
        for handle in handles:
            handle.seek(0, os.SEEK_END)
        self._logs.add(path)

    def _cut(self, path: str, length: int) -> None:
        """The loop's first rows came after the checkpoint. A file that it made goes, to get its header again."""
        if not os.path.isfile(path) or os.path.getsize(path) <= length:
            return
        if length or path in self._writes.opened:
            self._put(path, np.fromfile(path, np.uint8, length))
        else:
            os.unlink(path)

    def _keep(self, path: str) -> None:
        if self._journal:
            self._writes.earlier.keep(path)

    def _has_had(self, path: str, content: np.ndarray) -> bool:
        with untouched():
            files = filter(os.path.isfile, (path, self._writes.earlier.place(path)))
            return any(np.array_equal(np.fromfile(file, np.uint8, len(content)), content) for file in files)

    def _positions(self) -> "weakref.WeakKeyDictionary[IO[Any], tuple[str, int, int]]":
        files = [(path, file) for path, file in self._writes.open_files() if file.seekable()]
        return weakref.WeakKeyDictionary(
            {file: (path, _position(file), os.fstat(file.fileno()).st_size) for path, file in files}
        )

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._start)

    def _path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._start, name))

    def _parse(self, line: str) -> tuple[str, int]:
        name, length = json.loads(line)
        return self._path(name), length


def _position(file: IO[Any]) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


def _lines(journal: Path | None) -> list[str]:
    """A kill may have cut the last one short."""
    with untouched():
        lines = journal.read_text().splitlines() if journal and journal.exists() else []
    return [line for line in lines if line.endswith("]") and line.count('["') == 1]
