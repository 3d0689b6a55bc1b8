"""The common writers that open a file outside Python: compiled libraries."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from hvdrl.base import asked
from hvdrl.base.frames import package_of, user_frames
from hvdrl.base.patches import Patches
from hvdrl.files.paths import Paths, Use, mode_of_text


class _Writer(NamedTuple):
    module: str
    name: str
    position: int
    keyword: str
    use: Use | None
    """None if the next argument is a mode, as for `open`."""


_WRITERS = [
    _Writer("torch.serialization", "save", 1, "f", "replace"),
    _Writer("torch.serialization", "load", 0, "f", "read"),
    _Writer("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "replace"),
    _Writer("torch.jit._serialization", "save", 1, "f", "replace"),
    _Writer("torch.jit._serialization", "load", 0, "f", "read"),
    _Writer("torch.export", "save", 1, "f", "replace"),
    _Writer("torch.export", "load", 0, "f", "read"),
    _Writer("h5py", "File.__init__", 1, "name", None),
    _Writer("pyarrow.parquet.core", "write_table", 1, "where", "replace"),
    _Writer("pyarrow.parquet.core", "read_table", 0, "source", "read"),
    _Writer("safetensors.torch", "save_file", 1, "filename", "replace"),
    _Writer("safetensors.torch", "load_file", 0, "filename", "read"),
    _Writer("cv2", "imwrite", 0, "filename", "replace"),
    _Writer("cv2", "imread", 0, "filename", "read"),
]

_KEEP_THEIR_DATABASES = frozenset({"mlflow", "optuna"})


def install(patches: Patches, paths: Paths) -> None:
    """Give each the path that the view chooses."""
    for writer in _WRITERS:
        patches.when_imported(writer.module, partial(_wrap, patches, paths, writer))
    patches.when_imported("cv2", partial(_wrap_video_writer, patches, paths))
    for name in ("sqlite3", "sqlite3.dbapi2"):
        patches.when_imported(name, lambda module: patches.wrap(module, "connect", partial(_connect, paths)))
    patches.when_imported("torch", lambda torch: patches.wrap(torch, "from_file", partial(_map, paths)))


def _wrap(patches: Patches, paths: Paths, writer: _Writer, module: ModuleType) -> None:
    kind, _, name = writer.name.rpartition(".")
    if kind:
        patches.wrap(getattr(module, kind), name, partial(_call, paths, writer))
    elif hasattr(module, name):
        patches.wrap_everywhere(module, name, partial(_call, paths, writer))


class _Constructor:
    """Takes the place of a compiled class. OpenCV frees the instances of a subclass wrongly, and crashes."""

    def __init__(self, kind: type, build: Callable[..., Any]) -> None:
        self._kind, self._build = kind, build

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._build(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def __instancecheck__(self, thing: object) -> bool:
        return isinstance(thing, self._kind)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._kind,)


def _wrap_video_writer(patches: Patches, paths: Paths, cv2: ModuleType) -> None:
    if kind := getattr(cv2, "VideoWriter", None):
        build = patches.wrapped(kind, partial(_call, paths, _Writer("", "", 0, "filename", "replace")))
        patches.replace(cv2, "VideoWriter", _Constructor(kind, build))


def _call(paths: Paths, writer: _Writer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    place = writer.position
    mode = args[place + 1] if len(args) > place + 1 else kwargs.get("mode")
    use = writer.use or mode_of_text(str(mode or "r"))
    if len(args) > place:
        args = (*args[:place], _real(paths, args[place], use), *args[place + 1 :])
    elif writer.keyword in kwargs:
        kwargs[writer.keyword] = _real(paths, kwargs[writer.keyword], use)
    return original(*args, **kwargs)


def _real(paths: Paths, given: Any, use: Use) -> Any:
    if isinstance(given, str) and "://" in given:
        return given
    return paths.call(given, use, lambda path: path)


def _map(
    paths: Paths, original: Callable[..., Any], /, filename: Any, shared: Any = None, *a: Any, **k: Any
) -> Any:
    return original(_real(paths, filename, "update" if shared else "read"), shared, *a, **k)


def _connect(paths: Paths, original: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks share a database only where each adds rows of its own, or a library sees to it that one does."""
    if os.fsdecode(database).startswith(("file:", ":")):
        return original(database, *args, **kwargs)
    if asked.shard or not _KEEP_THEIR_DATABASES.isdisjoint(map(package_of, user_frames())):
        return original(database, *args, **kwargs)
    if os.path.exists(log := f"{os.fsdecode(database)}-wal"):  # It has the latest rows.
        _real(paths, log, "update")
    return original(_real(paths, database, "update"), *args, **kwargs)
