"""One checkpoint's content, as a rank reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdrl.errors import CheckpointError
from hvdrl.files.scope import untouched
from hvdrl.resume import blocks, codes, format1, identity, script
from hvdrl.resume.baseline import Baseline
from hvdrl.resume.decoder import Source
from hvdrl.resume.folder import Entry, checksums

SHARED = "shared.json"


def rank_file(rank: int, format: int = 2) -> str:
    """The name of the file with that rank's state."""
    return f"rank{rank}.{'pt' if format == 1 else 'state'}"


class Saved:
    """A rank that the checkpoint does not have reads a lower one's state."""

    @untouched()
    def __init__(self, entry: Entry, trusted: bool, rank: int) -> None:
        self.path, self.format = entry.path, int(entry.manifest["format"])
        names = checksums(entry.manifest)
        self.ranks = sum(rank_file(each, self.format) in names for each in range(len(names)))
        packs = [self.path / name for name in names if name.endswith(blocks.SUFFIX)]
        self.source = Source(str(self.path), blocks.Stored(packs), trusted)
        self.packs = blocks.Packs(path for path in packs if path.name.startswith(f"rank{rank}-"))
        shared = "shared.pt" if self.format == 1 else SHARED
        if shared not in names or not self.ranks:
            raise CheckpointError(f"The checkpoint {self.path} lacks some of its files. Move it away.")
        self.shared: dict[str, Any] = (
            format1.read(self.path / shared)
            if self.format == 1
            else json.loads((self.path / shared).read_text())
        )
        self._read: dict[int, dict[str, Any]] = {}
        self.own = self.of_rank(rank % self.ranks)
        own_files = {shared, identity.FILE, *(rank_file(each, self.format) for each in range(self.ranks))}
        self.files = {
            name: (self.path / name).read_bytes()
            for name in names
            if name not in own_files and not name.endswith(blocks.SUFFIX)
        }
        """A library's own."""

    @untouched()
    def of_rank(self, rank: int) -> dict[str, Any]:
        if rank not in self._read:
            self._read[rank] = self._load(self.path / rank_file(rank, self.format))
        return self._read[rank]

    def _load(self, path: Path) -> dict[str, Any]:
        if self.format > 1:
            return dict(codes.loads(path.read_bytes()))
        own = format1.read(path)
        return dict(own, states=self.shared["states"] | own["states"])

    @untouched()
    def state(self, stored: Any, base: Baseline | None = None) -> Any:
        """One entry of a rank's "states", "counters" or "buffers", or its "streams"."""
        return stored if self.format == 1 else script.attach(stored, self.source, base)

    def write(self, things: Mapping[str, Any], part: str, base: Baseline) -> None:
        """Give each of the things its state, if that part of the rank's file has it."""
        for name in (name for name in things if name in self.own[part]):
            if self.format == 1:
                format1.write(things[name], self.own[part][name], self.source)
            else:
                things[name].load_state_dict(self.state(self.own[part][name], base))
