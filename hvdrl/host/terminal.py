"""The terminal of `hvdrl run`, which the ranks on its host open by name, since no launcher passes it on."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO

from hvdrl.base import environment

_VARIABLE = "_HVDRL_TERMINAL"


class Terminal(NamedTuple):
    """A device, and a folder in which the ranks settle who uses it."""

    device: str
    claims: str

    def open(self) -> tuple[TextIO, TextIO]:
        """For reading and for writing."""
        reading, writing = (os.open(self.device, mode | os.O_NOCTTY) for mode in (os.O_RDONLY, os.O_WRONLY))
        return os.fdopen(reading, errors="replace"), os.fdopen(writing, "w", 1, errors="replace")


@contextmanager
def offered() -> Iterator[None]:
    """To the processes that are started inside."""
    if not os.isatty(0):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="hvdrl-terminal-", ignore_cleanup_errors=True) as claims:
        word = json.dumps([os.ttyname(0), claims]).encode().hex()
        with environment.variables({_VARIABLE: word}):
            yield


def find() -> Terminal | None:
    """On another host the folder is missing, and the device's name means another terminal."""
    word = os.environ.get(_VARIABLE)
    found = Terminal(*json.loads(bytes.fromhex(word))) if word else None
    return found if found and os.path.isdir(found.claims) else None
