"""The text files that a script starts anew at its top, and fills as it trains.

A resumed launch has wiped them by the time it reaches its loop. So a checkpoint holds their content, and puts it back.
A file that this launch has not wiped is never touched.
"""

import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from hvdrl.base.messages import log, warn

_MOST_BYTES = 64 << 20


class Wiped:
    """The files that this job has opened with "w", as text, outside its loops."""

    def __init__(self) -> None:
        self.handles: dict[str, weakref.ref[IO[Any]] | None] = {}
        self.in_loop = False

    def note(self, path: str, file: IO[Any] | None = None) -> None:
        """With no handle, it is another process's, which has to append."""
        if not self.in_loop or file is None or path in self.handles:
            self.handles[path] = weakref.ref(file) if file else None

    def open_handle(self, path: str) -> IO[Any] | None:
        file = (reference := self.handles[path]) and reference()
        return file if file and not file.closed else None


class Logs:
    """One loop's: the wiped files that change while it runs."""

    def __init__(self, wiped: Wiped) -> None:
        self._wiped = wiped
        self._at_start = {path: self._flushed(path) for path in list(wiped.handles)}
        self._too_large: set[str] = set()
        wiped.in_loop = True

    def state_dict(self) -> dict[str, bytes]:
        found, room = {}, _MOST_BYTES
        for path, before in self._at_start.items():
            if (now := self._flushed(path)) is None or now == before:
                continue
            if now[0] <= room:
                room -= now[0]
                with open(path, "rb") as file:
                    found[os.path.relpath(path)] = file.read()
            elif path not in self._too_large:
                self._too_large.add(path)
                warn(
                    f"{path} is too large for a checkpoint, and a resumed launch will wipe it. Open it with 'a'."
                )
        return found

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        for name, content in state.items():
            if (path := os.path.abspath(name)) in self._at_start and os.path.isfile(path):
                log.debug("checkpoints: %s, which this launch has wiped, gets its content back", path)
                with open(path, "r+b") as file:
                    file.write(content)
                    file.truncate()
                if handle := self._wiped.open_handle(path):
                    handle.seek(0, os.SEEK_END)
                self._at_start[path] = None

    def _flushed(self, path: str) -> tuple[int, int] | None:
        if handle := self._wiped.open_handle(path):
            with suppress(OSError):
                handle.flush()
        if not os.path.isfile(path):
            return None
        return os.path.getsize(path), os.stat(path).st_mtime_ns
