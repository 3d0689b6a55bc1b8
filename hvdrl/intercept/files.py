"""`open`, and the functions of `os`, `shutil` and `tempfile` through which Python code reaches files.

A spawned child imports this before its script, so nothing here imports torch.
"""

import builtins
import glob
import os
import pathlib
import pkgutil
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from hvdrl.base.patches import Patches, replace_everywhere
from hvdrl.files.overlay import Overlay
from hvdrl.files.paths import Paths, mode_of_flags, mode_of_text
from hvdrl.files.scope import ASIDE, Scope, thread, untouched
from hvdrl.files.view import Keeper, Recorder, View
from hvdrl.host.workers import OnArrival
from hvdrl.intercept import file_writers, programs
from hvdrl.intercept.spawning import send_to_spawned

_OPEN_ALIASES = ("_open", "_builtin_open", "bltn_open", "io_open")
_LOOKING = "stat access chmod chown utime statvfs listxattr getxattr setxattr"
_Original = Callable[..., Any]


class StandIn:
    """For a built-in function. Like one, it is no method in a class, equals it in a set, and pickles by name."""

    def __init__(self, name: str, original: _Original, patched: _Original) -> None:
        update_wrapper(self, original, updated=())
        self._name, self._original, self._patched = name, original, patched

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._patched(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[_Original, tuple[str]]:
        return pkgutil.resolve_name, (self._name,)


def swap(patches: Patches, module: ModuleType, name: str, wrapper: _Original) -> None:
    """Wrap a built-in function, also where the standard library and NumPy have put it away."""
    original = getattr(module, name)
    is_open = (module, name) == (builtins, "open")
    make = partial(StandIn, f"{module.__name__}:{name}", patched=patches.wrapped(original, wrapper))
    replace_everywhere(patches, module, name, make, _OPEN_ALIASES * is_open)
    stand_in = getattr(module, name)
    for kind in filter(
        None, (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None))
    ):
        if getattr(kind, name, None) is original:
            patches.replace(kind, name, stand_in)
    if is_open:
        patches.when_imported("numpy.lib._datasource", partial(_give_to_numpy, patches, original, stand_in))


def _give_to_numpy(patches: Patches, original: _Original, stand_in: StandIn, module: ModuleType) -> None:
    openers = module._file_openers._file_openers
    openers[None] = stand_in
    patches.on_undo(partial(openers.update, {None: original}))


def install(patches: Patches, view: View) -> None:
    """Let the view choose each path that this process, and its children, really use."""
    paths = Paths(view)
    changes = _Changes(paths)
    wrappers: dict[str, _Original] = {
        "open": changes.open_descriptor,
        "mkdir": changes.mkdir,
        "truncate": changes.truncate,
        "symlink": changes.symlink,
        "link": changes.link,
        "rmdir": partial(changes.remove, "folder"),
        **dict.fromkeys(["remove", "unlink"], partial(changes.remove, "file")),
        **dict.fromkeys(["rename", "replace"], changes.rename),
    }
    looks = _Looks(paths)
    wrappers |= {"listdir": looks.listdir, "scandir": looks.scandir}
    if isinstance(view, Overlay):
        wrappers |= dict.fromkeys(_LOOKING.split(), partial(looks.look, True))
        wrappers |= dict.fromkeys(["lstat", "readlink"], partial(looks.look, False))
        wrappers |= {"chdir": looks.chdir, "getcwd": looks.getcwd}
    for name, wrapper in wrappers.items():
        swap(patches, os, name, wrapper)
    swap(patches, builtins, "open", changes.open)
    patches.wrap_everywhere(shutil, "rmtree", changes.rmtree)
    patches.wrap(tempfile, "_sanitize_params", changes.temporary)
    file_writers.install(patches, paths)
    programs.install(patches, paths)
    layer = (
        (view.layer.aside, view.below.journal.folder, view.below.opened)
        if isinstance(view, Overlay)
        else None
    )
    send_to_spawned(
        patches,
        "files",
        lambda: OnArrival(_install_in_child, view.folder, view.scope, view.alone, layer, view.keeper),
    )


def _install_in_child(
    folder: str | None, scope: Scope, alone: bool, layer: tuple[Any, ...] | None, keeper: Keeper | None
) -> None:
    if folder is None:
        view = View(folder, scope, None)
    elif os.path.isdir(folder):
        view = Overlay(folder, scope, None, *layer) if layer else Recorder(folder, scope, None)
    else:
        return
    view.alone, view.keeper = alone, keeper
    install(Patches(), view)


class _Changes:
    """The wrappers that every rank has."""

    def __init__(self, paths: Paths) -> None:
        self._paths, self._view = paths, paths.view

    def open(self, original: _Original, /, file: Any, mode: Any = "r", *a: Any, **k: Any) -> Any:
        if k.get("opener") or not isinstance(mode, str):  # An opener calls `os.open`.
            return original(file, mode, *a, **k)
        use = mode_of_text(mode)
        opened = self._paths.call(file, use, lambda path: original(path, mode, *a, **k))
        if use != "read" and (meant := self._paths.meant(file)):
            self._view.appends.opened(meant, opened, mode)
            if self._view.listener:
                self._view.listener.has_opened(meant, opened, mode)
        return opened

    def open_descriptor(self, original: _Original, /, path: Any, flags: int, *a: Any, **k: Any) -> int:
        def call(real: Any) -> int:
            return int(original(real, flags, *a, **k))

        return self._paths.call(path, mode_of_flags(flags), call, k.get("dir_fd"))

    def truncate(self, original: _Original, /, path: Any, length: int) -> None:
        self._paths.call(path, "update", lambda real: original(real, length))

    def mkdir(self, original: _Original, /, path: Any, *a: Any, **k: Any) -> None:
        self._paths.call(path, "folder", lambda real: original(real, *a, **k), k.get("dir_fd"))

    def symlink(self, original: _Original, /, src: Any, dst: Any, *a: Any, **k: Any) -> None:
        self._paths.call(dst, "create", lambda real: original(src, real, *a, **k), k.get("dir_fd"))
        if isinstance(self._view, Overlay):
            self._view.has_links = True

    def link(self, original: _Original, /, src: Any, dst: Any, **k: Any) -> None:
        source = self._paths.for_reading(src, k.get("src_dir_fd"))

        def link(real: Any) -> None:
            if real is dst:
                original(source, dst, **k)
            else:  # A write to the layer must never reach a real file.
                with untouched(), open(source, "rb") as file, open(real, "xb") as copy:
                    shutil.copyfileobj(file, copy)

        self._paths.call(dst, "create", link, k.get("dst_dir_fd"))

    def remove(self, kind: str, original: _Original, /, path: Any, **k: Any) -> None:
        if (meant := self._paths.meant(path, k.get("dir_fd"))) is None:
            return original(path, **k)

        def really(real: str) -> None:
            if self._view.keeper and real == meant and kind != "folder":
                self._view.keeper.keep_all(real)
            original(self._paths.given(path, meant, real), **k)

        with untouched(), self._view.lock:
            if links := self._paths.links:
                links.detach(os.path.dirname(meant) if kind == "file" else meant)
            return self._view.remove(meant, really, kind)

    def rmtree(
        self, original: _Original, /, path: Any, ignore_errors: bool = False, *a: Any, **k: Any
    ) -> None:
        with suppress(*[FileNotFoundError] * bool(ignore_errors)):
            self.remove("tree", lambda real, **k: original(real, ignore_errors, *a, **k), path, **k)

    def rename(self, original: _Original, /, src: Any, dst: Any, **k: Any) -> None:
        paths, folders = self._paths, (k.get("src_dir_fd"), k.get("dst_dir_fd"))
        source, target = map(paths.meant, (src, dst), folders)
        if source is None or target is None:
            real = paths.for_reading(src, folders[0])
            return paths.call(dst, "replace", lambda path: original(real, path, **k), folders[1])

        def really(real_source: str, real_target: str) -> None:
            if self._view.keeper and real_target == target:
                self._view.keeper.moving(real_source, real_target)
            original(paths.given(src, source, real_source), paths.given(dst, target, real_target), **k)

        if self._view.listener:
            self._view.listener.writing(target, "replace")
        with untouched(), self._view.lock:
            if links := paths.links:
                links.detach(source, deep=True)
                links.detach(os.path.dirname(target))
                links.note_overwrite(target)
            return self._view.rename(source, target, really)

    def temporary(self, original: _Original, /, *args: Any) -> Any:
        """`tempfile` keeps the real `os.unlink`, so it has to know the real path."""
        with untouched():  # It tries out the temporary folder by writing there.
            prefix, suffix, folder, kind = original(*args)
        view = self._view
        if os.fsdecode(folder) == view.scope.temporary:
            view.scope.note_prefix(os.fsdecode(prefix))
        elif isinstance(view, Overlay) and self._paths.meant(
            inner := os.path.join(folder, prefix or kind(1))
        ):
            folder = os.path.dirname(self._paths.call(inner, "replace", os.fspath))
        return prefix, suffix, folder, kind


class _Looks:
    """Rank 0 has only the listings, which leave out the other ranks' folder."""

    def __init__(self, paths: Paths) -> None:
        self._paths, self._view = paths, paths.view

    def look(self, follow: bool, original: _Original, /, path: Any = None, *a: Any, **k: Any) -> Any:
        if thread.untouched:
            return original(path, *a, **k)
        follow = k.get("follow_symlinks", follow)
        return self._paths.read(path, lambda real: original(real, *a, **k), k.get("dir_fd"), follow)

    def listdir(self, original: _Original, /, path: Any = None) -> Any:
        names = self._names("." if path is None else path)
        return original(path) if names is None else names

    def scandir(self, original: _Original, /, path: Any = None) -> Any:
        folder = "." if path is None else path
        if (names := self._names(folder)) is None:
            return original(path)
        real = {}
        if not self._paths.in_layer(folder):
            with suppress(OSError):  # The real entries know their types, which saves a `stat` for each.
                real = {entry.name: entry for entry in original(folder)}
        for name in self._view.differing(self._paths.meant(folder) or "/"):
            real.pop(os.fsencode(name) if isinstance(os.fspath(folder), bytes) else name, None)
        return _Entries([real.get(name) or _Entry(name, os.path.join(folder, name)) for name in names])

    def _names(self, folder: Any) -> list[Any] | None:
        """None where the real listing will do."""
        view, meant = self._view, self._paths.meant(folder)
        if meant is None or (
            meant != view.scope.start and view.is_as_on_disk(meant) and not self._paths.in_layer(folder)
        ):
            return None
        with untouched():
            names = [name for name in view.names(meant) if name != ASIDE]
        return list(map(os.fsencode, names)) if isinstance(os.fspath(folder), bytes) else names

    def chdir(self, original: _Original, /, path: Any) -> None:
        original(self._paths.for_reading(path))

    def getcwd(self, original: _Original, /) -> str:
        return str(original() if thread.untouched else self._view.meant(original()))


class _Entries(Iterator["_Entry"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list["_Entry"]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> "_Entry":
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *error: object) -> None: ...

    def close(self) -> None: ...


class _Entry:
    """As `os.DirEntry`, of which no instance can be made."""

    def __init__(self, name: Any, path: Any) -> None:
        self.name, self.path = name, path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False
