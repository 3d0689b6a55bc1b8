"""The checkpoint folder as all ranks see it. One rank per file system keeps a whole copy."""

import json
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hvdrl.comm.group import Group
from hvdrl.errors import CheckpointError
from hvdrl.files.scope import untouched
from hvdrl.report.spool import write_atomically
from hvdrl.resume import trust
from hvdrl.resume.command import command, is_this_command
from hvdrl.resume.folder import Draft, Entry, Folder, checksums, manifest_of
from hvdrl.resume.identity import Stored

T = TypeVar("T")

_ROUND_BYTES = 64 << 20  # What is sent in one collective.
_LOCK_SECONDS = 5  # The ranks of a job that was just killed may still be going.


class CheckpointStorage:
    """Every method but `run_name` and `close` is a collective."""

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
        self.was_used = False
        """Whether an earlier launch has opened the folder."""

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
        self._owns_job, self.was_used = fits or not used, bool(known)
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
    def save(
        self,
        loop: int,
        step: int,
        own: Mapping[str, Iterable[Any]],
        again: Collection[str],
        previous: Entry | None,
        keep: int,
    ) -> Entry:
        """Each rank writes its `own` new files, given in parts, and names those of `previous` that it needs `again`."""
        group, action = self._group, f"take the checkpoint of step {step}"
        draft = self._folder.begin(
            loop, step, group.broadcast("save a checkpoint", os.urandom(6).hex(), True)
        )
        try:
            ranks = self._on_each(
                action, lambda: ({name: draft.write(name, own[name]) for name in own}, again)
            )
            files = {name: checksum for new, _ in ranks for name, checksum in new.items()}
            self._spread(action, {name: rank for rank, (new, _) in enumerate(ranks) for name in new}, draft)
            old = {
                name: checksums(previous.manifest)[name] for _, names in ranks for name in names if previous
            }
            manifest = manifest_of(files | old)
            signature = trust.sign(_signed(manifest)) if group.rank == 0 else ""
            manifest["signature"] = group.broadcast("sign a checkpoint", signature, True)

            def commit() -> None:
                for name in old if previous else ():
                    draft.take(self.path / previous.path.name / name)  # type: ignore[union-attr]
                draft.commit(manifest)
                self._folder.prune(loop, keep)

            self._on_each(action, commit if self.keeps else bool)
        finally:
            if self.keeps:
                draft.discard()
        return Entry(step, draft.path, manifest)

    @untouched()
    def load(self, loop: int) -> tuple[Entry, bool] | None:
        """The newest whole checkpoint that any host has, which all then have, and whether this user has signed it."""
        group = self._group
        entries = self._on_each("be read", lambda: self._folder.newest(loop) if self.keeps else None)
        server = max(range(group.size), key=lambda rank: found.step if (found := entries[rank]) else -1)
        if (entry := entries[server]) is None:
            return None
        draft = self._folder.begin(loop, entry.step, os.urandom(6).hex())
        lacks = self.keeps and (entries[group.rank] or entry._replace(manifest={})).manifest != entry.manifest
        names = dict.fromkeys(checksums(entry.manifest), server)
        self._spread("be read", names, draft if lacks else None, entry.path)
        self._on_each("be read", partial(draft.commit, entry.manifest) if lacks else bool)
        is_signed = group.rank == 0 and trust.is_signed(
            _signed(entry.manifest), entry.manifest.get("signature", "")
        )
        return entry._replace(path=draft.path), group.broadcast("check a signature", is_signed, True)

    def preserve(self, path: Path, ranks: int) -> Path:
        """Keep a copy of a checkpoint of that many ranks for good."""
        return self._on_each(
            "be written", lambda: self._folder.preserve(path, ranks) if self.keeps else path
        )[0]

    def _spread(
        self, action: str, holders: Mapping[str, int], draft: Draft | None, source: Path | None = None
    ) -> None:
        """Send each file from the rank that holds it to the file systems whose drafts lack it."""
        group = self._group
        lacking = {name for name in holders if draft and self.keeps and not (draft.partial / name).exists()}
        for name in sorted(set().union(*group.gather("send a checkpoint", lacking, True).values())):
            folder, start = source or (draft.partial if draft else self.path), 0
            while True:
                read = partial(_read, folder / name, start) if group.rank == holders[name] else bytes
                part = self._on_each(action, read)[holders[name]]
                write = partial(draft.write, name, [part], append=True) if draft and name in lacking else str
                self._on_each(action, write)
                start += len(part)
                if len(part) < _ROUND_BYTES:
                    break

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


def _signed(manifest: Mapping[str, Any]) -> str:
    return json.dumps([manifest["sha256"], manifest.get("xxh128")], sort_keys=True)


def _read(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_ROUND_BYTES)
