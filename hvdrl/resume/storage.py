"""The checkpoint folder as all ranks see it. One rank per file system keeps a whole copy."""

import json
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hvdrl.comm.group import Group
from hvdrl.errors import CheckpointError
from hvdrl.files.scope import untouched
from hvdrl.report.spool import write_atomically
from hvdrl.resume.command import command, is_this_command
from hvdrl.resume.folder import Folder
from hvdrl.resume.identity import Stored

T = TypeVar("T")

_ROUND_BYTES = 64 << 20  # What the ranks send together in one collective.
_LOCK_SECONDS = 5  # The ranks of a job that was just killed may still be going.


class Loaded(NamedTuple):
    """One checkpoint's files, as this rank needs them."""

    path: str
    files: dict[str, bytes]
    own: bytes
    """This rank's file, or that of a lower rank if the checkpoint has too few."""
    ranks: int


class CheckpointStorage:
    """Every method but `run_name` is a collective."""

    def __init__(self, group: Group, path: Path) -> None:
        self.path = path
        self._group = group
        self._folder = Folder(path)
        self.keeps = False
        """Whether this rank writes its file system's copy."""
        self._on_each("be used", lambda: None if group.rank else self._acquire())
        self._choose_keepers()
        self._job: dict[str, Any] = {}
        self._owns_job = False

    def close(self) -> None:
        self._folder.release()

    def open_job(self, any_command: bool) -> str:
        """The key that names the job across its launches. A launch that may not resume here gets a new one."""
        found = self._on_each("be read", self._read_job)
        used = [job for job, has_checkpoints in found if job and has_checkpoints]
        known = used or [job for job, _ in found if job]
        fits = bool(known) and (any_command or is_this_command(known[0]["command"]))
        job = known[0] if fits else {"key": uuid.uuid4().hex}
        self._job = self._group.broadcast("name the job", {"runs": {}, **job, "command": command()}, True)
        self._owns_job = fits or not used
        self._write_job()
        return str(self._job["key"])

    def run_name(self, loop: int) -> str | None:
        """That of the MLflow run in which an earlier launch had this loop."""
        return self._job["runs"].get(str(loop))

    def note_run_name(self, loop: int, name: str) -> None:
        """Rank 0's name counts."""
        if name := self._group.broadcast("name the run", name, True):
            self._job["runs"][str(loop)] = name
            self._write_job()

    def loops(self) -> dict[int, Stored]:
        """Those that any host has checkpoints of."""
        found = self._on_each("be read", lambda: self._folder.loops() if self.keeps else {})
        return {number: loop for own in reversed(found) for number, loop in own.items()}

    @untouched()
    def save(self, loop: int, step: int, files: Mapping[str, bytes], own: bytes, keep: int) -> None:
        """`files` are the same on all ranks, so they are not sent. Only a rank that `keeps` needs them."""
        group, draft = self._group, self._folder.begin(loop, step)
        for name, data in files.items() if self.keeps else ():
            draft.append(name, data)
        size = max(_ROUND_BYTES // group.size, 1 << 16)
        for start in range(0, max(group.gather("save a checkpoint", len(own), True).values()), size):
            for rank, part in group.gather("save a checkpoint", own[start : start + size], True).items():
                if self.keeps:
                    draft.append(_own_name(rank), part)

        def commit() -> None:
            if self.keeps:
                draft.commit()
                if draft.error:
                    raise draft.error
                self._folder.prune(loop, keep)

        self._on_each(f"take the checkpoint of step {step}", commit)

    @untouched()
    def load(self, loop: int) -> Loaded | None:
        """The newest whole checkpoint that any host has."""
        group = self._group
        entries = self._on_each("be read", lambda: self._folder.newest(loop) if self.keeps else None)
        server = max(range(group.size), key=lambda rank: found.step if (found := entries[rank]) else -1)
        if (entry := entries[server]) is None:
            return None
        ranks = sum(_own_name(rank) in entry.sizes for rank in range(len(entry.sizes)))
        own, others = _own_name(group.rank % ranks), set(map(_own_name, range(ranks)))
        unneeded = set(map(_own_name, range(group.size, ranks)))
        files = {}
        for name in (name for name in entry.sizes if name not in unneeded):
            wanted, parts = name == own or name not in others, []
            for start in range(0, entry.sizes[name], _ROUND_BYTES):
                part = _read(entry.path / name, start) if group.rank == server else b""
                part = group.gather("load a checkpoint", part, True)[server]
                parts.append(part if wanted else b"")
            if wanted:
                files[name] = b"".join(parts)
        return Loaded(str(entry.path), files, files.pop(own), ranks)

    @property
    def _job_file(self) -> Path:
        return self.path / "job.json"

    def _read_job(self) -> tuple[dict[str, Any] | None, bool]:
        try:
            job = json.loads(self._job_file.read_text()) if self.keeps else None
        except (FileNotFoundError, ValueError):
            job = None
        return job, self.keeps and self._folder.has_checkpoints()

    def _acquire(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not self.keeps:
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Another job is running with its checkpoints in {self.path}. "
                    "Give this one its own checkpoint_dir."
                )
            self.keeps = self._folder.acquire()
            time.sleep(0 if self.keeps else 0.1)

    def _choose_keepers(self) -> None:
        """The lowest rank on each file system. Locks cannot tell that, since not all reach from host to host."""
        group = self._group
        mark = group.broadcast("find the file systems", os.urandom(6).hex(), True)
        probes = [self.path / f".probe-{mark}-{rank}" for rank in range(group.size)]

        def probe() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            probes[group.rank].touch()

        def decide() -> None:
            if not self.keeps and not any(other.exists() for other in probes[: group.rank]):
                self._acquire()

        try:
            self._on_each("be used", probe)
            self._on_each("be used", decide)
        finally:
            with untouched(), suppress(OSError):
                probes[group.rank].unlink()

    def _write_job(self) -> None:
        if self._owns_job:
            text = json.dumps(self._job)
            self._on_each(
                "be written", lambda: write_atomically(self._job_file, text) if self.keeps else None
            )

    def _advice(self) -> str:
        if not self.path.exists():
            return "The folder is not there, and so it has no checkpoint. A new launch starts from the beginning."
        whole = "Earlier checkpoints are whole. " * (self.path.is_dir() and self._folder.has_checkpoints())
        return f"{whole}Make room, or choose another checkpoint_dir, and launch again."

    def _on_each(self, action: str, work: Callable[[], T]) -> list[T]:
        """Each rank's result. One rank's trouble with its disk is raised on all."""
        result, problem = None, None
        with untouched():
            try:
                result = work()
            except CheckpointError as error:
                problem = str(error)
            except OSError as error:
                problem = (
                    f"{self.path} cannot {action}, on rank {self._group.rank}: {error.strerror or error}."
                )
                with suppress(OSError):
                    problem += f" {self._advice()}"
        ranks = self._group.gather("use the checkpoint folder", (result, problem), True).values()
        for _, problem in ranks:
            if problem:
                raise CheckpointError(problem)
        return [result for result, _ in ranks]  # type: ignore[misc]


def _own_name(rank: int) -> str:
    return f"rank{rank}.pt"


def _read(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_ROUND_BYTES)
