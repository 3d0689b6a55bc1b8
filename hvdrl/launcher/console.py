"""Passes the launcher's standard error on, without the ranks' notes and without mpirun's account of an abort."""

import os
import re
import select
import sys
import threading
from contextlib import suppress
from typing import IO

from hvdrl.host.endings import MARK, Note

_RULE = b"-" * 74 + b"\n"
_ABORTS = re.compile(
    rb"Primary job +terminated|MPI_ABORT was invoked|\w+run (detected that one or more|noticed that process rank|"
    rb"has exited due to process rank)"
)
_SIGNALLED = re.compile(rb"process rank (\d+) with PID .*? exited on\s+signal (\d+)", re.DOTALL)
_EXITED = re.compile(rb"Process name: \[.*,(\d+)\]\s+Exit code: +(\d+)")
_UNFINISHED = re.compile(rb"has exited due to process rank (\d+)")
_MORE_HELP = re.compile(
    rb'^\[\S+:\d+\] (.*help-mpi-api.txt / mpi-abort|Set MCA parameter "orte_base_help).*\n', re.M
)
_PATIENCE = 0.2  # For the rest of a note or of a message.


class Console:
    """A thread reads the pipe, so that the launcher never waits."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.notes: list[Note] = []
        self.muted = False
        self.at_line_start = True
        self._pipe = pipe
        self._thread = threading.Thread(target=self._run, name="hvdrl-console", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._thread.join(5)

    def _run(self) -> None:
        held = b""
        while True:
            if held and not select.select([self._pipe], [], [], _PATIENCE)[0]:
                held = self._show(held)
            if not (data := os.read(self._pipe.fileno(), 1 << 16)):
                self._show(held)
                return
            held = self.filter(held + data)

    def filter(self, data: bytes) -> bytes:
        """Returns the end of the data, if it may be the start of something to leave out."""
        while found := re.search(re.escape(MARK) + b"|" + _RULE, data):
            self._show(data[: found.start()])
            data = data[found.start() :]
            inner, end, rest = data[len(found[0]) :].partition(b"\n" if found[0] == MARK else _RULE)
            if not end:
                return data
            if found[0] == MARK:
                self.notes += filter(None, [Note.parse(inner)])
            elif _ABORTS.match(inner):
                self._read_abort(inner)
            else:  # The rule that closes this may open the next.
                self._show(_RULE)
                rest = data[len(_RULE) :]
            data = rest
        tail = max((n for n in range(1, len(_RULE)) if data[-n:] in (MARK[:n], _RULE[:n])), default=0)
        self._show(data[: len(data) - tail])
        return data[len(data) - tail :]

    def _read_abort(self, message: bytes) -> None:
        if found := _SIGNALLED.search(message):
            self.notes.append(Note("died", int(found[1]), 128 + int(found[2])))
        elif found := _EXITED.search(message):
            self.notes.append(Note("died", int(found[1]), int(found[2])))
        elif found := _UNFINISHED.search(message):
            self.notes.append(Note("died", int(found[1])))

    def _show(self, data: bytes) -> bytes:
        """What was held in vain may still have notes in it."""
        data = re.sub(re.escape(MARK) + rb"(.*)\n", self._take_note, _MORE_HELP.sub(b"", data))
        if data and not self.muted:
            self.at_line_start = data.endswith(b"\n")
            with suppress(OSError):  # The terminal has gone, and the ranks are to save all the same.
                sys.stderr.buffer.write(data)
                sys.stderr.flush()
        return b""

    def _take_note(self, found: re.Match[bytes]) -> bytes:
        self.notes += filter(None, [Note.parse(found[1])])
        return b""
