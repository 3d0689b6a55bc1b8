"""What the launcher's pipe carries comes out whole, however it is cut into pieces."""

import json
import os
import random

from hvdrl.host.endings import MARK, Note
from hvdrl.launcher.console import Console

RULE = b"-" * 74 + b"\n"
ABORT = (
    RULE + b"mpirun noticed that process rank 3 with PID 0 on node a exited on signal 11 (Fault).\n" + RULE
)
KEPT = [
    b"50%\r",
    b"\xff\n",
    b"---",
    RULE + b"There are not enough slots\n" + RULE + b".\n",
    RULE + b"a table\n",
]


def test_notes_and_aborts_are_taken_out_and_all_else_stays(capfdbinary):
    note = Note("failed", 1, 1, "ValueError: x")
    for seed in range(200):
        chance = random.Random(seed)
        parts = chance.sample([*KEPT, ABORT, MARK + json.dumps(note).encode() + b"\n"], len(KEPT) + 2)
        data, (source, sink) = b"|".join(parts), os.pipe()
        with open(source, "rb") as pipe:
            console, held = Console(pipe), b""
            while data:
                size = chance.randint(1, 90)
                held, data = console.filter(held + data[:size]), data[size:]
            os.write(sink, held)
            os.close(sink)
            console.close()
        assert capfdbinary.readouterr().err == b"|".join(part * (part in KEPT) for part in parts)
        assert sorted(console.notes) == [Note("died", 3, 139), note]
