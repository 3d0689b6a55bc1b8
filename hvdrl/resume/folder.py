"""The checkpoint folder on one file system. `docs/checkpoints.md` describes its format."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from xxhash import xxh3_128

from hvdrl.base.messages import warn
from hvdrl.errors import CheckpointError
from hvdrl.resume import blocks, identity
from hvdrl.resume.identity import Identity, Stored

FORMAT = 2
_MANIFEST = "manifest.json"
_TRANSIENT = ".partial-"
_BLOCK = 1 << 24


class Entry(NamedTuple):
    """A checkpoint whose files have the checksums that its manifest lists."""

    step: int
    path: Path
    manifest: dict[str, Any]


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

    def begin(self, loop: int, step: int, mark: str) -> "Draft":
        """Ranks that give the same `mark` write to the same draft."""
        return Draft(self.path / f"loop{loop}-step{step:09d}", mark)

    def preserve(self, path: Path, ranks: int) -> Path:
        """A copy of a checkpoint that is never pruned. Its files take no more room where they can be linked."""
        draft = Draft(path.with_name(f"kept-{ranks}ranks-{path.name}"), os.urandom(6).hex())
        for file in path.iterdir():
            draft.take(file)
        draft.commit()
        return draft.path

    def prune(self, loop: int, keep: int) -> None:
        for _, path in sorted(self._steps(str(loop)))[:-keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            shutil.rmtree(path.replace(self.path / f"{_TRANSIENT}{path.name}"), ignore_errors=True)

    def _steps(self, loop: str) -> Iterator[tuple[int, Path]]:
        for path in self.path.iterdir():
            if match := re.fullmatch(rf"loop{loop}-step(\d+)", path.name):
                yield int(match[1]), path


class Draft:
    """A checkpoint that is being written."""

    def __init__(self, path: Path, mark: str) -> None:
        self.path = path
        self.partial = path.with_name(f"{_TRANSIENT}{mark}")

    def write(self, name: str, parts: Iterable[Any], append: bool = False) -> str:
        """Returns their checksum."""
        self.partial.mkdir(exist_ok=True)
        digest = _digest(name)
        with (self.partial / name).open("ab" if append else "wb") as file:
            for part in parts:
                file.write(part)
                digest.update(part)
            file.flush()
            os.fsync(file.fileno())
        return str(digest.hexdigest())

    def take(self, file: Path) -> None:
        """From another checkpoint."""
        self.partial.mkdir(exist_ok=True)
        try:
            os.link(file, self.partial / file.name)
        except OSError:  # Some file systems have no links.
            shutil.copyfile(file, self.partial / file.name)
            _flush(self.partial / file.name)

    def commit(self, manifest: dict[str, Any] | None = None) -> None:
        if manifest:
            self.write(_MANIFEST, [json.dumps(manifest, indent=1).encode()])
        _flush(self.partial)
        try:
            self.partial.rename(self.path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Or this folder has the checkpoint already.
                raise
        _flush(self.path.parent)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)


def checksums(manifest: dict[str, Any]) -> dict[str, str]:
    """By file."""
    return manifest["sha256"] | manifest.get("xxh128", {})


def manifest_of(files: dict[str, str]) -> dict[str, Any]:
    """For files with these checksums."""
    packs = {name: found for name, found in files.items() if name.endswith(blocks.SUFFIX)}
    others = {name: found for name, found in files.items() if name not in packs}
    return {"format": FORMAT, "sha256": others, "xxh128": packs}


def _digest(name: str) -> Any:
    """A pack may have many gigabytes, and holds only numbers."""
    return xxh3_128() if name.endswith(blocks.SUFFIX) else hashlib.sha256()


def _verify(path: Path) -> dict[str, Any]:
    manifest = json.loads((path / _MANIFEST).read_text())
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"The checkpoint {path} has format {manifest['format']}, and this hvdrl reads up to format {FORMAT}. "
            "Upgrade hvdrl, or choose another checkpoint_dir."
        )
    for name, expected in checksums(manifest).items():
        if Path(name).name != name:
            raise ValueError(f"{name} is not in its folder")
        digest = _digest(name)
        with (path / name).open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
        if digest.hexdigest() != expected:
            raise ValueError(f"{name} does not have its checksum")
    return dict(manifest)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with suppress(*[OSError] * path.is_dir()):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
