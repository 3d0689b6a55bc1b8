"""What ranks above 0 may print: warnings, errors and hvdrl's debug log, with the rank, and nothing else."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Any, TextIO

from hvdrl.base.messages import log
from hvdrl.base.patches import Patches


class _Stream:
    """Stands in for a standard stream. Whoever keeps it after the job writes to the real one."""

    def __init__(self, stream: TextIO, patches: Patches, prefix: str | None) -> None:
        self._stream = stream
        self._patches = patches
        self._prefix = prefix
        self._at_line_start = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not self._patches.active:
            return self._stream.write(text)
        if self._prefix is not None:
            for line in text.splitlines(keepends=True):
                self._stream.write(self._prefix + line if self._at_line_start else line)
                self._at_line_start = line.endswith("\n")
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def silence(patches: Patches, rank: int) -> None:
    """Drop this rank's output and progress bars, and put its number before its errors."""
    patches.replace(sys, "stdout", _Stream(sys.stdout, patches, None))
    patches.replace(sys, "stderr", _Stream(sys.stderr, patches, f"[rank {rank}] "))
    patches.wrap(logging.Logger, "callHandlers", _log_problems_only)
    patches.when_imported("tqdm.std", lambda module: patches.wrap(module.tqdm, "__init__", _hidden_bar))


def _log_problems_only(
    original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord
) -> None:
    """Past the script's handlers, whose files rank 0 is writing."""
    if record.levelno >= logging.WARNING or logger is log:
        print(logging.Formatter(logging.BASIC_FORMAT).format(record), file=sys.stderr)


def _hidden_bar(original: Callable[..., None], bar: Any, /, *args: Any, **kwargs: Any) -> None:
    """Not `disable=True`, which stops the counter that some loops test."""
    file_position = 4
    if len(args) > file_position:
        original(bar, *args[:file_position], _Nowhere(), *args[file_position + 1 :], **kwargs)
    else:
        original(bar, *args, **{**kwargs, "file": _Nowhere()})
