"""A sweep's folder: what the sweep is, and each trial's output, files, checkpoints and mark of success."""

import fcntl
import hashlib
import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from hvdrl.base.credentials import shown_command
from hvdrl.errors import HvdrlError
from hvdrl.experiment import grid
from hvdrl.launcher.script import Script
from hvdrl.options import Options
from hvdrl.report.spool import write_atomically

HOME = Path("sweeps")
RECORD = "sweep.json"
# The options that change what a trial learns. Any other may differ when a sweep goes on.
_DECIDING = ("batch", "timesteps", "lr_scale", "shard", "compression", "sooner", "rollout_quorum")


class TrialFolder:
    """`files` is the trial's working folder."""

    def __init__(self, parent: Path, point: grid.Point) -> None:
        self.point = point
        self.path = parent / grid.folder_name(point)
        self.files, self.checkpoints = self.path / "files", self.path / "checkpoints"
        self.log, self._done = self.path / "output.log", self.path / "done"

    @property
    def version(self) -> str | None:
        """The checksum of the script with which it has finished, if it has."""
        return self._done.read_text() if self._done.exists() else None

    def finish(self, version: str) -> None:
        write_atomically(self._done, version)

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("loop*-step*"))


class SweepFolder:
    """A sweep is its script, that script's arguments and the deciding options. Its grid and its seeds may grow."""

    def __init__(self, path: Path | None, script: Script, ranks: int) -> None:
        options = vars(replace(Options.from_environment(), **script.options))
        words = [f"--{name}={options[name]}" for name in _DECIDING if options[name] != getattr(Options, name)]
        words = [*["-np", str(ranks)] * (ranks > 1), *words, *["-m"] * script.is_module]
        self.command = shown_command([*words, os.path.normpath(script.target), *script.arguments])
        self.name = script.target if script.is_module else Path(script.target).stem
        plain = shlex.split(self.command) == [Path(script.target).name]
        suffix = "" if plain else f"-{hashlib.sha256(self.command.encode(errors='replace')).hexdigest()[:6]}"
        self.path = (path or HOME / (re.sub(r"[^\w.-]", "_", self.name) + suffix)).expanduser().resolve()
        source = Path(script.target)
        self.version = hashlib.sha256(source.read_bytes()).hexdigest() if source.is_file() else "module"
        self.record = read(self.path) if (self.path / RECORD).exists() else {"command": self.command}
        if self.record["command"] != self.command:
            raise HvdrlError(
                f"{self.path} holds another sweep, of `{self.record['command']}`. Choose another --dir."
            )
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


def latest() -> Path | None:
    """The folder of the sweep that was last started here, unless it was given one with --dir."""
    found = max(HOME.glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime, default=None)
    return found.parent if found else None
