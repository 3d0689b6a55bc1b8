"""The folder through which rank 0 hands records to the process that writes them to MLflow."""

import fcntl
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_LAUNCH = "launch-"


class Spool:
    """Both sides keep its records open, so they get through even if the folder is removed."""

    ARTIFACTS_KEPT = 2
    """The writer's exit code when all has been sent but some artifacts."""

    def __init__(self, folder: Path, descriptor: int | None = None) -> None:
        self.folder = folder
        self._file = open(descriptor or self.records, "a+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # A job may end in an exit handler.

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    @classmethod
    def create(cls, parent: Path | None) -> "Spool":
        """In a folder that the job's launches share, or else in a temporary one."""
        if parent is None or not parent.parent.exists():
            return cls(Path(tempfile.mkdtemp(prefix="hvdrl-run-")))
        parent.mkdir(exist_ok=True)
        return cls(Path(tempfile.mkdtemp(prefix=f"{_LAUNCH}{time.time_ns()}-", dir=parent)))

    def take_turn(self) -> list["Spool"]:
        """Wait until earlier launches' writers have gone, and return what they left unsent."""
        if not self.folder.name.startswith(_LAUNCH):
            return []
        with suppress(OSError):  # The lock lasts as long as this process.
            fcntl.lockf(os.open(self.folder.with_name("lock"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
        return [Spool(path) for path in left_in(self.folder.parent) if path.name < self.folder.name]

    @property
    def had_loop(self) -> Path:
        """It exists once some launch of the job has reached a loop that can resume."""
        return (self.folder.parent if self.folder.name.startswith(_LAUNCH) else self.folder) / "had-loop"

    def note_loop(self) -> None:
        with suppress(OSError):
            self.had_loop.touch()

    @property
    def records(self) -> Path:
        """One JSON object a line, each with a `kind`."""
        return self.folder / "records.jsonl"

    @property
    def progress(self) -> Path:
        """Which run the writer is on, and how far it has read."""
        return self.folder / "progress.json"

    @property
    def problem(self) -> Path:
        """Why the latest attempt to write failed."""
        return self.folder / "problem.txt"

    @property
    def artifact_problem(self) -> Path:
        return self.folder / "artifact-problem.txt"

    def make_room(self) -> Path:
        """A new folder for an artifact."""
        return Path(tempfile.mkdtemp(prefix="hvdrl-", dir=self.folder if self.folder.exists() else None))

    def append(self, kind: str, **fields: Any) -> None:
        # The first newline ends whatever a kill or a full disk has cut short.
        self._file.write(b"\n" + json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def read(self, offset: int) -> Iterator[tuple[Record, int]]:
        """Whole records from that byte on, each with the offset of the next."""
        rest = b""
        while block := os.pread(self._file.fileno(), 1 << 18, offset + len(rest)):
            *lines, rest = (rest + block).split(b"\n")
            for line in lines:
                offset += len(line) + 1
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                yield record, offset

    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def remove(self) -> None:
        """Emptied first, which tells a writer that still waits for its turn."""
        self._file.truncate(0)
        self._file.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def left_in(parent: Path) -> list[Path]:
    """The spools of a job's launches, from the oldest."""
    return sorted(path.parent for path in parent.glob(f"{_LAUNCH}*/records.jsonl"))


def write_atomically(path: Path, text: str) -> None:
    """Write the file so that a reader sees either the old text or all of the new."""
    part = path.with_suffix(".part")
    part.write_text(text, encoding="utf-8", errors="replace")
    os.replace(part, path)
