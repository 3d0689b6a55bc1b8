"""The folder through which rank 0 hands records to the process that writes them to MLflow."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Spool:
    folder: Path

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
            file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def read(self, offset: int) -> Iterator[tuple[Record, int]]:
        """Whole records from that byte on, each with the offset of the next."""
        with self.records.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n"):
                    offset += len(line)
                    yield json.loads(line), offset


def write_atomically(path: Path, text: str) -> None:
    part = path.with_suffix(".part")
    part.write_text(text, encoding="utf-8", errors="replace")
    os.replace(part, path)
