"""The common writers that open a file outside Python: compiled libraries, and programs such as ffmpeg."""

import os
import subprocess
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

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


def install(patches: Patches, paths: Paths) -> None:
    """Give each the path that the view chooses."""
    for writer in _WRITERS:
        patches.when_imported(writer.module, partial(_wrap, patches, paths, writer))
    patches.when_imported("cv2", partial(_wrap_video_writer, patches, paths))
    patches.when_imported("sqlite3", lambda module: patches.wrap(module, "connect", partial(_connect, paths)))
    patches.wrap(subprocess.Popen, "__init__", partial(_start_program, paths))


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


def _reachable(paths: Paths, given: Any) -> Any:
    """For a path that may be read or written. It changes only if the file, or its folder, is in the layer."""
    if not isinstance(given, (str, os.PathLike)) or (found := paths.for_reading(given)) is given:
        return given
    folder = os.path.dirname(given)
    return found if os.path.exists(given) or paths.for_reading(folder) is not folder else given


def _connect(paths: Paths, original: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """SQLite has its own locks, and the ranks may be sharing the file."""
    is_path = not str(database).startswith(("file:", ":"))
    return original(_reachable(paths, database) if is_path else database, *args, **kwargs)


def _start_program(
    paths: Paths, original: Callable[..., None], process: Any, /, args: Any, *rest: Any, **kwargs: Any
) -> None:
    if kwargs.get("cwd") is not None:
        kwargs["cwd"] = paths.for_reading(kwargs["cwd"])
    elif isinstance(args, (list, tuple)) and not kwargs.get("shell"):
        args = [_reachable(paths, word) if _is_path(word) else word for word in args]
        if (
            len(args) > 2
            and "ffmpeg" in os.path.basename(str(args[0]))
            and _is_path(args[-1])
            and args[-2] != "-i"
        ):
            args[-1] = _real(paths, args[-1], "replace")
    original(process, args, *rest, **kwargs)


def _is_path(word: Any) -> bool:
    """A bare word such as `log` is rather a command."""
    if not isinstance(word, str):
        return isinstance(word, os.PathLike)
    return not word.startswith("-") and "://" not in word and ("/" in word or bool(os.path.splitext(word)[1]))
