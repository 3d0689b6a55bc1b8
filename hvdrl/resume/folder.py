"""The checkpoint folder on one file system. `docs/checkpoints.md` describes its format."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from hvdrl.base.messages import warn
from hvdrl.errors import CheckpointError
from hvdrl.resume import identity
from hvdrl.resume.identity import Identity, Stored

FORMAT = 1
_MANIFEST = "manifest.json"
_TRANSIENT = ".partial-"
_BLOCK = 1 << 24


class Entry(NamedTuple):
    """A checkpoint whose files have the checksums that its manifest lists."""

    step: int
    path: Path
    sizes: dict[str, int]


class Folder:
    """The checkpoint folder on this rank's file system."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[bytes] | None = None

    def acquire(self) -> bool:
        """Whether this process is now the only one that writes here. The kernel frees a dead one's lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = (self.path / "lock").open("ab")
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Not flock, which forked workers would inherit.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                lock.close()
                return False
            warn(f"{self.path} cannot be locked ({error.strerror}), so see that no second job uses it.")
        self._lock = lock
        for leftover in self.path.glob(f"{_TRANSIENT}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return True

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def has_checkpoints(self) -> bool:
        return self.path.is_dir() and any(self._steps(r"\d+"))

    def loops(self) -> dict[int, Stored]:
        """What each loop's newest readable checkpoint says of it."""
        found: dict[int, Stored] = {}
        for _, path in sorted(self._steps(r"\d+")):
            number = int(path.name.removeprefix("loop").partition("-")[0])
            try:
                data = (path / identity.FILE).read_bytes()
                found[number] = Stored(Identity.parse(data), json.loads(data)["finished"])
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                found.setdefault(number, Stored(None, False))
        return found

    def newest(self, loop: int) -> Entry | None:
        """The newest whole checkpoint. Damaged ones that are newer are set aside, with a warning."""
        for step, path in sorted(self._steps(str(loop)), reverse=True):
            try:
                return Entry(step, path, _verify(path))
            except (FileNotFoundError, ValueError, KeyError, TypeError) as damage:
                aside = tempfile.mkdtemp(prefix=f"damaged-{path.name}-", dir=self.path)
                path.replace(aside)
                warn(f"The checkpoint {path} is damaged ({damage}), so it is skipped. It is now {aside}.")
        return None

    def begin(self, loop: int, step: int) -> "Draft":
        return Draft(self.path / f"loop{loop}-step{step:09d}")

    def prune(self, loop: int, keep: int) -> None:
        for _, path in sorted(self._steps(str(loop)))[:-keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            shutil.rmtree(path.replace(self.path / f"{_TRANSIENT}{path.name}"), ignore_errors=True)

    def _steps(self, loop: str) -> Iterator[tuple[int, Path]]:
        for path in self.path.iterdir():
            if match := re.fullmatch(rf"loop{loop}-step(\d+)", path.name):
                yield int(match[1]), path


class Draft:
    """A checkpoint that is being written. It keeps its first error, since ranks must finish sending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: OSError | None = None
        self._partial = path.with_name(f"{_TRANSIENT}{os.urandom(6).hex()}")
        self._hashes: dict[str, hashlib._Hash] = {}

    def append(self, name: str, data: bytes) -> None:
        if self.error is None:
            try:
                self._partial.mkdir(exist_ok=True)
                with (self._partial / name).open("ab") as file:
                    file.write(data)
            except OSError as error:
                self.error = error
            self._hashes.setdefault(name, hashlib.sha256()).update(data)

    def commit(self) -> None:
        files = {name: digest.hexdigest() for name, digest in self._hashes.items()}
        self.append(_MANIFEST, json.dumps({"format": FORMAT, "sha256": files}, indent=1).encode())
        try:
            if self.error is None:
                for path in [*self._partial.iterdir(), self._partial]:
                    _flush(path)
                self._partial.rename(self.path)
                _flush(self.path.parent)
        except OSError as error:
            # Another host's copy of the folder may be a step behind, so that this one has the checkpoint already.
            self.error = None if error.errno == errno.ENOTEMPTY else error
        shutil.rmtree(self._partial, ignore_errors=True)


def _verify(path: Path) -> dict[str, int]:
    manifest = json.loads((path / _MANIFEST).read_text())
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"The checkpoint {path} has format {manifest['format']}, and this hvdrl reads up to format {FORMAT}. "
            "Upgrade hvdrl, or choose another checkpoint_dir."
        )
    for name, expected in manifest["sha256"].items():
        digest = hashlib.sha256()
        with (path / Path(name).name).open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
        if digest.hexdigest() != expected:
            raise ValueError(f"{name} does not have its checksum")
    return {name: (path / name).stat().st_size for name in manifest["sha256"]}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with suppress(*[OSError] * path.is_dir()):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
