"""The folder through which rank 0 hands records to the process that writes them to MLflow."""

import fcntl
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_LAUNCH = "launch-"


@dataclass(frozen=True)
class Spool:
    """The folder in which the job leaves its records for the writer."""

    folder: Path

    @classmethod
    def create(cls, parent: Path | None) -> "Spool":
        """In a folder that the job's launches share, or else in a temporary one."""
        if parent is None:
            return cls(Path(tempfile.mkdtemp(prefix="hvdrl-run-")))
        parent.mkdir(exist_ok=True)
        return cls(Path(tempfile.mkdtemp(prefix=f"{_LAUNCH}{time.time_ns()}-", dir=parent)))

    def take_turn(self) -> list["Spool"]:
        """Wait until earlier launches' writers have gone, and return what they left unsent."""
        if not self.folder.name.startswith(_LAUNCH):
            return []
        with suppress(OSError):  # The lock lasts as long as this process.
            fcntl.lockf(os.open(self.folder.with_name("lock"), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
        found = sorted(self.folder.parent.glob(f"{_LAUNCH}*/records.jsonl"))
        return [Spool(path.parent) for path in found if path.parent.name < self.folder.name]

    @property
    def records(self) -> Path:
        """One JSON object a line, each with a `kind`."""
        return self.folder / "records.jsonl"

    @property
    def progress(self) -> Path:
        """Which run the writer is on, and how far it has read. It exists once the store is open."""
        return self.folder / "progress.json"

    @property
    def problem(self) -> Path:
        """Why the latest attempt to write failed."""
        return self.folder / "problem.txt"

    def append(self, kind: str, **fields: Any) -> None:
        with self.records.open("ab", buffering=0) as file:
            # The first newline ends whatever a kill or a full disk has cut short.
            file.write(b"\n" + json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def read(self, offset: int) -> Iterator[tuple[Record, int]]:
        """Whole records from that byte on, each with the offset of the next."""
        with self.records.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n"):
                    offset += len(line)
                    try:
                        record = json.loads(line)
                    except ValueError:
                        continue
                    yield record, offset


def write_atomically(path: Path, text: str) -> None:
    """Write the file so that a reader sees either the old text or all of the new."""
    part = path.with_suffix(".part")
    part.write_text(text, encoding="utf-8", errors="replace")
    os.replace(part, path)
