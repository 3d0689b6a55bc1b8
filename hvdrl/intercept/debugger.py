"""`breakpoint()` and `pdb.set_trace()` on a rank of `hvdrl run`: one prompt, on the terminal of that command."""

import fcntl
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, TextIO

from hvdrl.base.frames import user_frames
from hvdrl.base.patches import Patches
from hvdrl.comm import world
from hvdrl.files.scope import untouched
from hvdrl.host import terminal

_HEAD_START = 1.0  # Rank 0 gets a breakpoint that it reaches within this long after another rank.


def install(rank: int) -> None:
    """Until the process exits."""
    patches, hits = Patches(), Counter[str]()

    def set_trace(
        pdb: ModuleType, original: Callable[..., None], *, header: str | None = None, **_: Any
    ) -> None:
        frame = next(user_frames())
        site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        connection = world.existing()
        # Between two collectives, the ranks count the hits of a line alike.
        hits[place := f"{zlib.crc32(os.fsencode(site))}-{connection and connection.watchdog.requests}"] += 1
        with untouched():
            if (found := terminal.find()) is None:
                print(
                    f"hvdrl: rank {rank} has no terminal, and passes the breakpoint at {site}.",
                    file=sys.__stderr__,
                )
                return
            if not _claim(os.path.join(found.claims, f"{place}-{hits[place]}"), rank):
                return
            reading, writing = found.open()
        sys.stdout.flush()
        print(f"\nhvdrl: rank {rank} is at a breakpoint, and the others wait. {header or ''}", file=writing)
        _debugger(pdb, rank, reading, writing).set_trace(frame)

    patches.when_imported(
        "pdb", lambda pdb: patches.wrap(pdb, "set_trace", lambda *a, **k: set_trace(pdb, *a, **k))
    )


def _claim(path: str, rank: int) -> bool:
    """The ranks that lose go on, so that the winner can step over a collective."""
    deadline = time.monotonic() + _HEAD_START * bool(rank)
    while time.monotonic() < deadline and not os.path.exists(path):
        time.sleep(0.01)
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


def _debugger(pdb: Any, rank: int, reading: TextIO, writing: TextIO) -> Any:
    class Debugger(pdb.Pdb):
        def interaction(self, frame: FrameType | None, traceback: Any) -> None:
            watchdog = connection.watchdog if (connection := world.existing()) else None
            if watchdog:
                watchdog.debugging = True
            fcntl.flock(reading, fcntl.LOCK_EX)  # Another rank may be at another breakpoint.
            try:
                super().interaction(frame, traceback)
            finally:
                fcntl.flock(reading, fcntl.LOCK_UN)
                if watchdog:
                    watchdog.debugging = False

    debugger = Debugger(stdin=reading, stdout=writing, skip=["hvdrl.*"], nosigint=True)
    debugger.prompt = f"(Pdb, rank {rank}) "
    return debugger
