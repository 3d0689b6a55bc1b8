"""The end of a layer, and of the temporary folder that a job's ranks on one host share."""

import glob
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from hvdrl.files.journal import Journal
from hvdrl.files.layer import Layer
from hvdrl.files.overlay import Notes
from hvdrl.files.verdicts import Judge, Verdict
from hvdrl.host.exits import SUPERVISOR

ASIDE = ".hvdrl-aside"


class Opening(NamedTuple):
    """What rank 0 knows as the job opens."""

    host: str
    start: str
    """Its working directory."""
    started: float
    """When its process began."""
    opened: float

    @property
    def aside(self) -> str:
        """Where the job keeps the files that have no place."""
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.opened))
        return os.path.join(self.start, ASIDE, f"{stamp}-{int(self.opened % 1 * 1e6):06d}")


def make_folder(opening: Opening) -> str:
    """Its name tells `hvdrl run` which folders are its job's."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix=_prefix(os.environ.get(SUPERVISOR, ""))))
    Path(folder, "job.json").write_text(json.dumps(opening))
    return folder


def empty(layer: Layer, opening: Opening) -> list[str]:
    """Put aside what is left, and remove the layer. Returns the paths that were put aside."""
    kept = layer.put_aside(os.path.join(opening.aside, os.path.basename(layer.root)), opening.start)
    leave(layer.root)
    return kept


def leave(root: str) -> None:
    """The last rank to leave removes the folder."""
    shutil.rmtree(root, ignore_errors=True)
    if not glob.glob("rank*", root_dir=os.path.dirname(root)):
        shutil.rmtree(os.path.dirname(root), ignore_errors=True)


def rescue(layer: Layer, notes: Notes, journal: Journal, opening: Opening) -> None:
    """For a job that has failed, whose ranks cannot meet. Rank 0 may be behind, so no real file is replaced."""
    claims = [
        claim for claim in layer.claims() if claim.path not in notes.copies or claim.path in notes.shares
    ]
    decided = Judge(journal, opening.started, opening.opened).decide(1, claims)
    for path, verdict in decided.items():
        if verdict.kind == "own" and os.path.lexists(path) and path not in notes.mine:
            decided[path] = Verdict("clash")
    try:
        layer.apply(decided, drops=False, final=True)
        kept = empty(layer, opening)
    except OSError as error:
        _say(f"a rank's files could not be put in place ({error}). They are in {layer.root}.")
        return
    if kept:
        _say(f"{len(kept)} file(s) of another rank, such as {kept[0]}, are kept in {opening.aside}.")


def rescue_all(supervisor: str) -> None:
    """Once every process of a launch has gone, for its ranks on this host that were killed."""
    for record in Path(tempfile.gettempdir()).glob(f"{_prefix(supervisor)}*/job.json"):
        opening, journal = Opening(*json.loads(record.read_text())), Journal(str(record.parent))
        for root in sorted(record.parent.glob("rank*")):
            notes = Notes()
            rescue(Layer(str(root), notes), notes, journal, opening)
        journal.close()


def _prefix(supervisor: str) -> str:
    return f"hvdrl-files-{supervisor}-" if supervisor else "hvdrl-files-"


def _say(text: str) -> None:
    print(f"hvdrl: {text}", file=sys.__stderr__, flush=True)
