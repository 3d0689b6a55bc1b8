"""Between a view, which takes absolute text, and a script, which gives paths in any form."""

import os
import posix
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from hvdrl.files.links import Links
from hvdrl.files.scope import ASIDE, thread, untouched
from hvdrl.files.view import CLOSED, Mode, View
from hvdrl.host import trial

T = TypeVar("T")
Use = Mode | Literal["read", "folder", "lend", "lent"]


def mode_of_text(mode: str) -> Use:
    """For the modes of `open`, and h5py's."""
    if "x" in mode or "-" in mode:
        return "create"
    return "replace" if "w" in mode else "append" if "a" in mode else "update" if "+" in mode else "read"


def mode_of_flags(flags: int) -> Use:
    """For those of `os.open`."""
    if flags & os.O_DIRECTORY or not flags & (os.O_ACCMODE | os.O_CREAT):
        return "read"
    if flags & os.O_EXCL:
        return "create"
    return "replace" if flags & os.O_TRUNC else "append" if flags & os.O_APPEND else "update"


class Paths:
    """A path that the view does not change is passed on as it was given."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.links = Links(found.files, found.source) if (found := trial.current()) else None
        self._layered = type(view).read is not View.read

    def meant(self, given: Any, folder: int | None = None) -> str | None:
        """The absolute path, or None for what the view leaves alone. `folder` is a descriptor."""
        view = self.view
        if thread.untouched or view.flags[CLOSED]:
            return None
        try:
            path = given if type(given) is str else os.fsdecode(given)
            if path[0] != "/":
                base = posix.getcwd() if folder is None else posix.readlink(f"/proc/self/fd/{folder}")
                path = f"{base}/{path}"
        except (OSError, TypeError, IndexError):  # It is a descriptor, or the real call raises too.
            return None
        if "/." in path or "//" in path or path[-1] == "/":
            path = view.meant(os.path.normpath(path).replace("//", "/"))
        return path if "\0" not in path and view.scope.covers(path) else None

    def given(self, given: Any, meant: str, real: str) -> Any:
        """The real path, in the form of the given one."""
        if real == meant and not (self._layered and self.in_layer(given)):
            return given
        return os.fsencode(real) if isinstance(os.fspath(given), bytes) else real

    def for_reading(self, given: Any, folder: int | None = None, follow: bool = True) -> Any:
        if not self._layered or (meant := self.meant(given, folder)) is None:
            return given
        with untouched():
            return self.given(given, meant, self.view.read(meant, follow))

    def read(
        self, given: Any, function: Callable[[Any], T], folder: int | None = None, follow: bool = True
    ) -> T:
        """Call the function with the path to read."""
        path = self.for_reading(given, folder, follow)
        try:
            return function(path)
        except FileNotFoundError:  # Rank 0 may have removed it this very moment.
            if (again := self.for_reading(given, folder, follow)) == path:
                raise
        return function(again)

    def call(self, given: Any, use: Use, function: Callable[[Any], T], folder: int | None = None) -> T:
        """Call the function with the real path. The layer is not settled meanwhile, so it should only open."""
        if use == "read":
            return self.read(given, function, folder)
        if (meant := self.meant(given, folder)) is None:
            return function(given)
        view = self.view
        if view.listener:
            view.listener.writing(meant, use)
        with view.lock:
            with untouched():
                if self.links and use != "lent":
                    self.links.detach(meant)
                    if use == "replace":
                        self.links.note_overwrite(meant)
                if use == "folder":
                    real = view.make_folder(meant)
                elif use == "lend":
                    real = view.lend(meant)
                else:
                    real = view.lent(meant) if use == "lent" else view.write(meant, use)
                if view.keeper and real == meant and use == "replace":
                    view.keeper.keep(meant, emptied=True)
                path = self.given(given, meant, real)
            if real != meant:
                return function(path)
        return function(path)  # Opening a pipe may block.

    def in_layer(self, given: Any) -> bool:
        path = given if type(given) is str else os.fsdecode(given)
        return ASIDE in path or (path[0] != "/" and ASIDE in posix.getcwd())
