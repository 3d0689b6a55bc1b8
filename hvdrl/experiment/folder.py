"""A sweep's folder: what the sweep is, and each trial's output, files, checkpoints and mark of success."""

import fcntl
import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from hvdrl.base.credentials import HIDDEN, is_command, shown_command, stored_command, without_digest
from hvdrl.errors import HvdrlError
from hvdrl.experiment import grid
from hvdrl.launcher.script import Script
from hvdrl.options import Options
from hvdrl.report.spool import write_atomically

HOME = Path("sweeps")
RECORD = "sweep.json"
# The options that change what a trial learns. Any other may differ when a sweep goes on.
_DECIDING = ("batch", "lr_scale", "shard", "compression", "sooner", "rollout_quorum")


class TrialFolder:
    """`files` is the trial's working folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files, self.checkpoints = path / "files", path / "checkpoints"
        self.log, self._done = path / "output.log", path / "done"
        self.spools = path / "mlflow", self.checkpoints / "mlflow"
        """Where its records wait while MLflow is down."""

    @property
    def version(self) -> str | None:
        """The checksum of the script with which it has finished, if it has."""
        return self._done.read_text() if self._done.exists() else None

    def finish(self, version: str) -> None:
        write_atomically(self._done, version)

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("loop*-step*"))


class PlannedTrial(TrialFolder):
    """`point` has the real values, which only the script gets, and `shown` has those for all else."""

    def __init__(self, parent: Path, point: grid.Point, shown: grid.Point) -> None:
        super().__init__(parent / grid.folder_name(shown))
        self.point, self.shown, self.label = point, shown, grid.label(shown)
        self._former = parent / grid.folder_name(point)

    def take_over(self) -> None:
        """Earlier releases had a secret in the folder's name."""
        if self._former != self.path and self._former.exists() and not self.path.exists():
            self._former.rename(self.path)


class SweepFolder:
    """A sweep is its script, that script's arguments and the deciding options. Its grid and its seeds may grow."""

    def __init__(self, path: Path | None, script: Script, ranks: int) -> None:
        options = vars(replace(Options.from_environment(), **script.options))
        words = [f"--{name}={options[name]}" for name in _DECIDING if options[name] != getattr(Options, name)]
        words = [*["-np", str(ranks)] * (ranks > 1), *words, *["-m"] * script.is_module]
        words += [os.path.normpath(script.target), *script.arguments]
        stored, self.command = stored_command(words), shown_command(words)
        self.name = script.target if script.is_module else Path(script.target).stem
        plain = shlex.split(self.command) == [Path(script.target).name]
        suffix = "" if plain else f"-{hashlib.sha256(stored.encode(errors='replace')).hexdigest()[:6]}"
        usual = HOME / (re.sub(r"[^\w.-]", "_", self.name) + suffix)
        self.path = (path or (usual if usual.exists() else _holding(words) or usual)).expanduser().resolve()
        source = Path(script.target)
        self.version = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else "module"
        self.record = read(self.path) if (self.path / RECORD).exists() else {"command": stored}
        before = self.record["command"]
        if not is_command(before, words):
            raise HvdrlError(
                f"{self.path} holds another sweep, of `{without_digest(before)}`. Choose another --dir."
            )
        self.assumed = before if HIDDEN in before and without_digest(before) == before else None
        """The command as an earlier release has masked it, with nothing to show that it was this one."""
        self.record["command"] = stored
        if self.path in (here := Path.cwd().resolve(), *here.parents):
            raise HvdrlError(
                f"--dir {self.path} holds the working directory. Give the sweep a folder of its own."
            )
        self._lock: IO[bytes] | None = None

    def acquire(self) -> None:
        """Until this process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / "lock").open("ab")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise HvdrlError(
                f"Another sweep is running in {self.path}. Wait for it, or choose another --dir."
            ) from None
        self.update()

    def update(self, **values: Any) -> None:
        self.record |= values
        write_atomically(self.path / RECORD, json.dumps(self.record, indent=1))


def read(path: Path) -> dict[str, Any]:
    """The record of the sweep in that folder."""
    try:
        return {"command": "", **json.loads((path / RECORD).read_text())}
    except (OSError, ValueError, TypeError) as error:
        raise HvdrlError(f"{path} is not a sweep's folder: its {RECORD} cannot be read ({error}).") from None


def trials(path: Path) -> list[TrialFolder]:
    """Those of the sweep in that folder that have been started."""
    return [trial for trial in map(TrialFolder, sorted(path.iterdir())) if trial.log.exists()]


def _holding(words: list[str]) -> Path | None:
    """Earlier releases named the folder after the masked command."""
    usual = _records(f"*-{'[0-9a-f]' * 6}")
    return next((path for path, record in usual if is_command(record["command"], words)), None)


def _records(pattern: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(HOME.glob(pattern)):
        with suppress(HvdrlError):
            yield path, read(path)


def by_run() -> dict[str, Path]:
    """The sweeps in the usual place, by the ids of their MLflow runs."""
    return {record["run"]: path for path, record in _records("*") if record.get("run")}


def latest() -> Path | None:
    """The folder of the sweep that was last started here, unless it was given one with --dir."""
    found = max(HOME.glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime, default=None)
    return found.parent if found else None
