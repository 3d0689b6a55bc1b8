"""Which paths are the script's. Devices, caches and temporary files are left alone, and so are hvdrl's own."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SYSTEM = ("/dev", "/proc", "/sys", "/run/user")
_CACHES = (
    "XDG_CACHE_HOME TORCH_HOME HF_HOME TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR "
    "NUMBA_CACHE_DIR MPLCONFIGDIR"
)
_SHARED = re.compile(r"/(\.cache|\.git|__pycache__|(site|dist)-packages)(/|$)|\.lock$")
_TEMPORARY = re.compile(r"tmp\w{8}|torchinductor_|torch_extensions$|ray$|pymp-|ompi\.|hvdrl-|\.")

_declared: set[str] = set()


class _Thread(threading.local):
    untouched = False


thread = _Thread()


@contextmanager
def untouched() -> Iterator[None]:
    """Inside, this thread's calls reach the real file system, and nothing notes them."""
    before, thread.untouched = thread.untouched, True
    try:
        yield
    finally:
        thread.untouched = before


def declare(path: "os.PathLike[str]") -> None:
    """From now on, this process writes that file, or in that folder, as it would without hvdrl."""
    _declared.add(os.path.abspath(path))


def is_declared(path: str) -> bool:
    """Whether `declare` was given this path, or a folder above it."""
    return bool(_declared) and any(place in _declared for place in upwards(path))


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

    def note_prefix(self, prefix: str) -> None:
        """`tempfile` is about to make a name that starts so."""
        if prefix and prefix not in self._prefixes:
            self._prefixes += (prefix,)

    def covers(self, path: str) -> bool:
        """For an absolute path."""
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
