"""Decides what becomes of each path that a rank above 0 has written."""

import os
import stat
from collections.abc import Iterable
from itertools import islice
from typing import Literal, NamedTuple

from hvdrl.files.clock import without_time
from hvdrl.files.journal import Journal
from hvdrl.files.scope import upwards

_EVENTS = "events.out.tfevents."
Signature = tuple[int, int] | None


class Claim(NamedTuple):
    """A file or folder in a rank's layer."""

    path: str
    is_folder: bool
    timeless: str | None = None
    """Its name without the time in it, if it has one."""
    known: bool = False
    """Whether the real file is one that this rank has written."""


class Verdict(NamedTuple):
    """A `copy` is dropped, an `own` one is put in place, and a `twin` or a `clash` is kept aside."""

    kind: Literal["copy", "own", "twin", "clash"]
    other: str = ""
    """A twin's counterpart on rank 0."""
    signature: Signature = None
    """Of the real file, as rank 0 sees it."""


def signature(path: str) -> Signature:
    """Tells whether two hosts see the same file."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return (0, 0) if stat.S_ISDIR(found.st_mode) else (found.st_size, int(found.st_mtime))


def is_event_file(path: str) -> bool:
    """TensorBoard's. Other ranks' loggers record nothing, so such a file counts as a copy of rank 0's."""
    return os.path.basename(path).startswith(_EVENTS)


class Judge:
    """Knows what rank 0 has written in the whole job, and which rank has put each other file in place."""

    def __init__(self, journal: Journal, started: float, opened: float) -> None:
        """The process has `started`, and the job has `opened`, at those times."""
        self._journal = journal
        self._started, self._opened = started, opened
        self._owners: dict[str, int] = {}
        self._timeless: dict[tuple[str, str], str] = {}
        self._indexed = 0

    def decide(self, rank: int, claims: Iterable[Claim]) -> dict[str, Verdict]:
        """Call this for the lower ranks first, with each folder before what it holds. A twin's content gets none."""
        self._journal.catch_up()
        for path, made in islice(self._journal.made.items(), self._indexed, None):
            folder, name = os.path.split(path)
            if timeless := without_time(name, (self._started, made)):
                self._timeless[folder, timeless] = path
        self._indexed = len(self._journal.made)
        verdicts: dict[str, Verdict] = {}
        twins: set[str] = set()
        for claim in claims:
            if twins.isdisjoint(upwards(claim.path)):
                verdict = verdicts[claim.path] = self._decide(rank, claim)
                if verdict.kind == "twin":
                    twins.add(claim.path)
        return verdicts

    def has_changed(self, path: str) -> bool:
        """Whether rank 0 has written or removed it."""
        return self._journal.find(path) is not None

    def _decide(self, rank: int, claim: Claim) -> Verdict:
        path, folder = claim.path, os.path.dirname(claim.path)
        real = signature(path)
        in_tree = real and not self._journal.trees.isdisjoint(upwards(path))
        if self.has_changed(path) or in_tree or (claim.is_folder and os.path.isdir(path)):
            return Verdict("copy", signature=real)
        if is_event_file(path) and any(map(is_event_file, self._journal.in_folder(folder))):
            return Verdict("copy")
        if claim.timeless and (other := self._timeless.get((folder, claim.timeless))):
            return Verdict("twin", other)
        if claim.is_folder:
            return Verdict("clash" if real else "own")
        if self._owners.get(path, rank) < rank:
            return Verdict("copy", signature=real)
        if real and not claim.known and path not in self._owners and os.lstat(path).st_ctime > self._opened:
            return Verdict("clash")  # Something that hvdrl does not see has written it meanwhile.
        self._owners[path] = rank
        return Verdict("own")
