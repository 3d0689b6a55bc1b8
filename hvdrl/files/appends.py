"""The lines that a rank appends to text files outside a training, as a loop over its share of some work does."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from hvdrl.files.scope import untouched


class Appends:
    """It knows the files that Python has open for writing, since their buffers hold lines too."""

    def __init__(self) -> None:
        self.refresh: Callable[[], None] = lambda: None
        """Calls `resume` if a training has ended unnoticed."""
        self.handles: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
        self._paused = False
        self._ends: dict[
            str, tuple[str, int]
        ] = {}  # By the script's path: the real one, and how far it is read.
        self._lines: defaultdict[str, list[bytes]] = defaultdict(list)

    def __bool__(self) -> bool:
        """Whether there may be lines to take."""
        return bool(self._lines or (self._ends and not self._paused))

    def opened(self, path: str, file: IO[Any], mode: str) -> None:
        self.handles[file] = path
        if "a" not in mode or "b" in mode:
            self._ends.pop(path, None)
            self._lines.pop(path, None)
            return
        self.refresh()
        if path not in self._ends:
            self._ends[path] = os.readlink(f"/proc/self/fd/{file.fileno()}"), os.fstat(file.fileno()).st_size

    def flush(self) -> set[str]:
        """Returns the paths that are open."""
        still_open = {file: path for file, path in list(self.handles.items()) if not file.closed}
        for file in still_open:
            with suppress(OSError, ValueError):  # The script hears of that as it closes the file.
                file.flush()
        return set(still_open.values())

    def pause(self) -> None:
        """A training starts. What the ranks append in it is each one's log of the same steps."""
        self._read()
        self._paused = True

    def resume(self) -> None:
        self._read()
        self._paused = False

    def take(self) -> dict[str, list[bytes]]:
        self._read()
        lines, self._lines = self._lines, defaultdict(list)
        return dict(lines)

    def _read(self) -> None:
        still_open = self.flush() if self._ends else set()
        ends, self._ends = self._ends, {}
        for path, (real, end) in ends.items():
            with suppress(FileNotFoundError), untouched(), open(real, "rb") as file:
                file.seek(end)
                if not self._paused and (lines := file.readlines()):
                    self._lines[path] += lines
                if path in still_open:
                    self._ends[path] = real, file.seek(0, os.SEEK_END)
