"""The notes in which ranks tell `hvdrl run` how they end, and the last line that it makes of them.

A note travels in the rank's standard error, which reaches the launcher from any host.
"""

import json
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

MARK = b"\x1ehvdrl "
_LONGEST = 300
_listeners: dict[int, list[Callable[["Note"], object]]] = {}


class Note(NamedTuple):
    """The kinds are "started", "failed", "stopped", "left" by `os._exit`, "lost" a peer, and "died"."""

    kind: str
    rank: int
    code: int = 0
    text: str = ""

    def send(self) -> None:
        """To whoever has called `listen` in this process."""
        short = self._replace(text=self.text.partition("\n")[0][:_LONGEST])
        with suppress(OSError):
            for listener in _listeners.get(os.getpid(), ()):
                listener(short)

    @classmethod
    def parse(cls, line: bytes) -> "Note | None":
        try:
            fields: Any = json.loads(line)
            return cls(*fields)
        except (ValueError, TypeError):
            return None


def listen(listener: Callable[[Note], object]) -> None:
    """Have this process's notes go there. A forked child's go nowhere."""
    _listeners.setdefault(os.getpid(), []).append(listener)


def has_listener() -> bool:
    """Whether `hvdrl run` will have the last word."""
    return os.getpid() in _listeners


def send_to_launcher() -> None:
    """From now on. The script may redirect its standard error later."""
    descriptor = os.dup(2)
    listen(lambda note: os.write(descriptor, MARK + json.dumps(note).encode() + b"\n"))


def last_line(notes: Iterable[Note], code: int, received: int | None) -> str:
    """What has happened, on which rank, and what to do next. `received` is a signal that `hvdrl run` got."""
    notes = list(notes)
    first = {
        kind: next((note for note in notes if note.kind == kind), None) for kind in ("stopped", "failed")
    }
    if (stopped := first["stopped"]) and stopped.code:
        return f"{stopped.text} Run the same command to go on."
    if received or stopped:
        cause = "Ctrl-C" if received in (None, signal.SIGINT) else signal.Signals(received or 0).name
        cause = (stopped and stopped.text) or cause
        when = "" if any(note.kind == "started" for note in notes) else " before the script had started"
        return f"{cause} ended the job on all ranks{when}. A loop that saves to --checkpoint-dir can go on."
    for place, note in enumerate(notes):
        if note.kind == "failed":
            return f"rank {note.rank} failed: {note.text.rstrip('.:')}. Fix that (see above), and run again."
        if note.kind == "left":
            return (
                f"rank {note.rank} left through os._exit({note.code}) at {note.text}, while the job needed it. "
                "Raise an exception there, or let every rank finish."
            )
        explained = any(other.rank == note.rank and other.kind != "started" for other in notes[:place])
        if note.kind == "died" and not explained:
            return _death(note)
    return f"the launch ended with code {code}, and no rank said why. Read the messages above, or run `hvdrl doctor`."


def _death(note: Note) -> str:
    if note.code == 128 + signal.SIGKILL:
        return f"rank {note.rank} was killed (SIGKILL). If nobody did that, the host ran out of memory: see `dmesg`."
    if note.code - 128 in signal.valid_signals():
        name = signal.strsignal(note.code - 128)
        return f"rank {note.rank} died of signal {note.code - 128} ({name}). For its stack, set PYTHONFAULTHANDLER=1."
    return (
        f"rank {note.rank} exited with code {note.code}, and did not say why. Look for its last output above."
    )
