"""Empties a rank's layer as the verdicts say. It needs only the disk, so it also serves a rank that is dead."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from hvdrl.base.messages import log
from hvdrl.files import holders, verdicts
from hvdrl.files.clock import without_time
from hvdrl.files.overlay import Notes
from hvdrl.files.scope import upwards, within
from hvdrl.files.verdicts import Claim, Verdict


class Layer:
    """The folder `root`, which holds a path of the script's at `root + path`."""

    def __init__(self, root: str, notes: Notes) -> None:
        self.root = root
        self.aside: dict[str, Verdict] = {}
        """These stay in the layer, where the rank can use them, until the job ends."""
        self._notes = notes
        self._started = psutil.Process().create_time()

    def claims(self) -> list[Claim]:
        """Each folder comes before what it holds."""
        return list(self._claims(""))

    def apply(self, decided: Mapping[str, Verdict], drops: bool, final: bool) -> None:
        """Without `drops`, the rank goes on reading its own copies."""
        held = holders.held(self.root) if decided else set()
        for path, verdict in decided.items():
            own = self.root + path
            if not os.path.lexists(own):
                continue
            if verdict.kind == "copy" and path in self._notes.shares and not _same(own, path):
                verdict = Verdict("clash")
            log.debug("files: %s is %s", path, _MEANINGS[verdict.kind])
            if verdict.kind in ("twin", "clash"):
                self.aside[path] = verdict
            elif verdict.kind == "own":
                self._put_in_place(path, stays=own in held and not final)
            else:
                self._notes.copies.add(path)
                if final or (drops and own not in held and verdict.signature == verdicts.signature(path)):
                    self._drop(path, verdict, final)
        for path in reversed(list(decided)) if drops else ():
            if _is_folder(self.root + path) and path not in self.aside and os.path.isdir(path):
                self._prune(path, held)

    def put_aside(self, folder: str, start: str) -> list[str]:
        """At the end. Move what has no place, and is no duplicate, into that folder. Returns those files' paths."""
        kept = []
        for path, verdict in self.aside.items():
            for file in self._files(path):
                counterpart = (verdict.other or path) + file[len(path) :]
                if not (verdict.other and verdicts.is_event_file(file)) and not _same(
                    self.root + file, counterpart
                ):
                    inner = file.removeprefix(start.rstrip("/")) if within(file, start) else file
                    _move(self.root + file, folder + inner)
                    kept.append(file)
        return kept

    def _claims(self, folder: str) -> Iterator[Claim]:
        for entry in sorted(os.scandir(self.root + folder), key=lambda entry: entry.name):
            path = f"{folder}/{entry.name}"
            if path in self.aside:
                continue
            with suppress(FileNotFoundError):  # A child of the rank has removed it.
                made = self._notes.born.get(path) or entry.stat(follow_symlinks=False).st_mtime
                is_own = path in self._notes.shares
                timeless = None if is_own else without_time(entry.name, (self._started, made))
                yield Claim(path, entry.is_dir(follow_symlinks=False), timeless, path in self._notes.mine)
                if entry.is_dir(follow_symlinks=False):
                    yield from self._claims(path)

    def _files(self, path: str) -> list[str]:
        if not _is_folder(self.root + path):
            return [path] if os.path.lexists(self.root + path) else []
        return [file for name in os.listdir(self.root + path) for file in self._files(f"{path}/{name}")]

    def _put_in_place(self, path: str, stays: bool) -> None:
        if _is_folder(self.root + path):
            os.makedirs(path, exist_ok=True)
            return
        _move(self.root + path, path if os.path.islink(self.root + path) else os.path.realpath(path), stays)
        self._notes.mine.add(path)
        self._notes.shares.discard(path)
        self._notes.extended.discard(path)

    def _drop(self, path: str, verdict: Verdict, final: bool) -> None:
        own = self.root + path
        if final and verdict.signature and not os.path.lexists(path):
            # This host does not see rank 0's disk. An exclusive open spares the file if it is only slow to.
            if _is_folder(own):
                os.makedirs(path, exist_ok=True)
            elif os.path.isfile(own):
                with suppress(FileExistsError), open(path, "xb") as target, open(own, "rb") as file:
                    shutil.copyfileobj(file, target)
        if not _is_folder(own) and (final or path not in self._notes.extended):
            os.unlink(own)
            self._notes.shares.discard(path)

    def _prune(self, path: str, held: set[str]) -> None:
        own = self.root + path
        if not any(own in upwards(busy) for busy in held):
            if os.getcwd() == own:
                os.chdir(path)
            with suppress(OSError):  # It is not empty.
                os.rmdir(own)


_MEANINGS = {
    "copy": "a copy of another rank's",
    "own": "this rank's own, and is put in place",
    "twin": "named from the clock, as one of rank 0's is, and is kept aside",
    "clash": "written by something else too, and is kept aside",
}


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _same(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and filecmp.cmp(first, second, shallow=False)


def _move(source: str, target: str, stays: bool = False) -> None:
    """A file that `stays` is still being written, so across file systems only its present content goes."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        partial = f"{target}.hvdrl-{os.getpid()}"
        shutil.copy2(source, partial, follow_symlinks=False)
        os.replace(partial, target)
        if not stays:
            holders.redirect(source, target)
            os.unlink(source)
