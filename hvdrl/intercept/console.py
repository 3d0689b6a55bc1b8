"""What the ranks print. Those above 0 show warnings, errors and hvdrl's debug log, with the rank, and nothing else."""

import io
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

from hvdrl.base.messages import log
from hvdrl.base.patches import Patches
from hvdrl.files.scope import untouched


class _Stream:
    """Stands in for a standard stream. Whoever keeps it after the job writes to the real one."""

    def __init__(self, stream: TextIO, patches: Patches, prefix: str | None, copy: TextIO | None) -> None:
        """Without a `prefix` it shows nothing."""
        self._stream = stream
        self._patches = patches
        self._prefix = prefix
        self._copy = copy
        self._at_line_start = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not self._patches.active:
            return self._stream.write(text)
        if self._copy:
            self._copy.write(text)
        if self._prefix is not None:
            shown = []
            for line in text.splitlines(keepends=True):
                shown.append(self._prefix + line if self._at_line_start else line)
                self._at_line_start = line.endswith("\n")
            self._stream.write("".join(shown))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def install(patches: Patches, rank: int, shows_all: bool, folder: str | None) -> None:
    """Drop what this rank should not show, and put its number before the rest. `folder` gets a file with all of it."""
    if rank or shows_all:
        _write_whole_lines(patches, sys.stdout)
        _write_whole_lines(patches, sys.stderr)
    if not (rank or folder):
        return
    copy, prefix = _open_copy(patches, folder, rank) if folder else None, f"[rank {rank}] " * bool(rank)
    patches.replace(
        sys, "stdout", _Stream(sys.stdout, patches, prefix if shows_all or not rank else None, copy)
    )
    patches.replace(sys, "stderr", _Stream(sys.stderr, patches, prefix, copy))
    if rank:
        patches.wrap(logging.Logger, "callHandlers", partial(_log_past_handlers, shows_all, copy))
        patches.when_imported("tqdm.std", lambda module: patches.wrap(module.tqdm, "__init__", _hidden_bar))


def _write_whole_lines(patches: Patches, stream: TextIO) -> None:
    """Under `python -u`, `print` writes a line in pieces, and another rank's could come between them."""
    if isinstance(stream, io.TextIOWrapper) and stream.write_through:
        restore = partial(stream.reconfigure, write_through=True, line_buffering=stream.line_buffering)
        patches.on_undo(lambda: stream.closed or restore())
        stream.reconfigure(write_through=False, line_buffering=True)


def _open_copy(patches: Patches, folder: str, rank: int) -> TextIO:
    with untouched():
        os.makedirs(folder := os.path.expanduser(folder), exist_ok=True)
        copy = open(os.path.join(folder, f"rank{rank}.log"), "a", 1, "utf-8", "replace")  # noqa: SIM115
    patches.on_undo(copy.close)
    return copy


def _log_past_handlers(
    shows_all: bool,
    copy: TextIO | None,
    original: Callable[..., None],
    logger: logging.Logger,
    record: logging.LogRecord,
) -> None:
    """Rank 0 is writing the files of the script's handlers."""
    target = sys.stderr if shows_all or record.levelno >= logging.WARNING or logger is log else copy
    if target:
        print(logging.Formatter(logging.BASIC_FORMAT).format(record), file=target)


def _hidden_bar(original: Callable[..., None], bar: Any, /, *args: Any, **kwargs: Any) -> None:
    """Not `disable=True`, which stops the counter that some loops test."""
    file_position = 4
    if len(args) > file_position:
        original(bar, *args[:file_position], _Nowhere(), *args[file_position + 1 :], **kwargs)
    else:
        original(bar, *args, **{**kwargs, "file": _Nowhere()})
