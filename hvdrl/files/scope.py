"""Which paths are the script's. Devices, caches and temporary files are left alone, and so are hvdrl's own."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator
from pathlib import Path

_SYSTEM = ("/dev", "/proc", "/sys", "/run/user")
_CACHES = (
    "XDG_CACHE_HOME TORCH_HOME HF_HOME TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR "
    "NUMBA_CACHE_DIR MPLCONFIGDIR"
)
ASIDE = ".hvdrl-aside"
"""In the folder where the job started. It holds what the ranks above 0 write."""
_SHARED = re.compile(r"/(\.hvdrl-aside|\.cache|\.git|__pycache__|(site|dist)-packages)(/|$)|\.lock$")
_TEMPORARY = re.compile(r"tmp\w{8}|torchinductor_|torch_extensions$|ray$|pymp-|ompi\.|hvdrl-|\.")

_TELLING = (".lock", "-packages", "__pycache__")

declared: set[str] = set()
"""What this process writes as it would without hvdrl: files, and folders with all that is in them."""
silenced: set[str] = set()
"""The folders of loggers that record nothing on this rank. Each stands for one of rank 0's, whatever its name."""


class _Thread(threading.local):
    untouched = 0


thread = _Thread()


class untouched(ContextDecorator):
    """Inside, this thread's calls reach the real file system, and nothing notes them. A generator is too slow here."""

    def __enter__(self) -> None:
        thread.untouched += 1

    def __exit__(self, *error: object) -> None:
        thread.untouched -= 1


def is_declared(path: str) -> bool:
    """Whether this path, or a folder above it, is among the `declared`."""
    return bool(declared) and not declared.isdisjoint(upwards(path))


def within(path: str, folder: str) -> bool:
    """Whether the path is the folder, or lies in it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def upwards(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it but the root."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


class Scope:
    """The folder in which the job started is the script's, wherever it is."""

    def __init__(self) -> None:
        self.start = os.getcwd()
        self.temporary = tempfile.gettempdir()
        self._given = " ".join([self.start, *sys.argv])
        caches = [os.path.abspath(os.environ[name]) for name in _CACHES.split() if os.environ.get(name)]
        self._alone = tuple(f"{folder}/" for folder in (*_SYSTEM, *caches))
        self._hidden = f"{Path('~').expanduser()}/.".replace("//", "/")
        self._prefixes: tuple[str, ...] = ()
        self._folders: dict[str, bool] = {}

    def note_prefix(self, prefix: str) -> None:
        """`tempfile` is about to make a name that starts so."""
        if prefix and prefix not in self._prefixes:
            self._prefixes += (prefix,)

    def covers(self, path: str) -> bool:
        """For an absolute path. Most names have the answer of their folder."""
        folder, _, name = path.rpartition("/")
        if folder == self.temporary or name[:1] == "." or name.endswith(_TELLING):
            return self._covers(path)
        if (found := self._folders.get(folder)) is None:
            found = self._folders[folder] = self._covers(path)
        return found

    def _covers(self, path: str) -> bool:
        near = within(path, self.start)
        if _SHARED.search(path, len(self.start.rstrip("/")) if near else 0):
            return False
        for prefix in (*self._alone, self._hidden):
            if path.startswith(prefix) and not (near and self.start.startswith(prefix)):
                return False
        if not path.startswith(f"{self.temporary}/"):
            return True
        top = path[len(self.temporary) + 1 :].partition("/")[0]
        made = _TEMPORARY.match(top) or any(
            top.startswith(prefix) and len(top) >= len(prefix) + 8 for prefix in self._prefixes
        )
        return not made or f"{self.temporary}/{top}" in self._given
