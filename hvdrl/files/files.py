"""Gives a rank its view, and settles the layers when the ranks meet. No collective hides in a write."""

import atexit
import functools
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from hvdrl.base.messages import warn
from hvdrl.comm.lockstep import Lockstep
from hvdrl.files import holders, leftovers, verdicts
from hvdrl.files.journal import Journal
from hvdrl.files.layer import Layer
from hvdrl.files.leftovers import Opening
from hvdrl.files.overlay import Overlay
from hvdrl.files.scope import Scope, is_declared, untouched, upwards
from hvdrl.files.verdicts import Claim, Judge, Signature, Verdict
from hvdrl.files.view import Recorder, View

_WHAT = "settle the files"


class _Request(NamedTuple):
    claims: list[Claim]
    moved: list[str]
    """The real paths that the rank sees as removed or replaced, though it has not changed them."""


class _Answer(NamedTuple):
    decided: dict[str, Verdict]
    moved: dict[str, Signature]


class _Links:
    """Code after the job may still use a name that this rank took from the clock. It leads to rank 0's until exit."""

    def __init__(self) -> None:
        self._made: list[str] | None = []
        self._pid = os.getpid()
        atexit.register(self._remove)

    def make(self, path: str, target: str) -> None:
        if self._made is not None and os.path.exists(target):
            with suppress(OSError):  # Another rank has had the same name.
                os.symlink(target, path)
                self._made.append(path)

    def _remove(self) -> None:
        made, self._made = self._made, None
        for path in filter(os.path.islink, made or ()) if os.getpid() == self._pid else ():
            os.unlink(path)


_links = functools.cache(_Links)


class Files:
    """Building one is a collective."""

    def __init__(self, lockstep: Lockstep, local_rank: int, say: Callable[[str], None]) -> None:
        self._lockstep, self._say = lockstep, say
        scope, rank = Scope(), lockstep.rank
        own = Opening(socket.gethostname(), scope.start, psutil.Process().create_time(), time.time())
        self.view: View
        if rank == 0:
            self.view = Recorder(leftovers.make_folder(own), scope, lockstep.rounds)
            os.mkdir(f"{self.view.folder}/rank0")
        self._opening, folder = lockstep.broadcast("open the files", (own, rank or self.view.folder), True)
        if own.host != self._opening.host or not os.path.isdir(folder):
            self._opening = self._opening._replace(start=scope.start)
            folder = leftovers.make_folder(self._opening)
        self._root = f"{folder}/rank{rank}"
        self._layer: Layer | None = None
        self._unmoved: list[str] = []
        if rank:
            os.makedirs(self._root)
            overlay = Overlay(folder, scope, lockstep.rounds, {rank, local_rank}, self._root, own.opened)
            self.view, self._journal = overlay, overlay.below.journal
            self._layer = Layer(self._root, overlay.notes)
            lockstep.raises_flag = lambda: overlay.notes.pending
            _links()  # Now, so that it acts after the script's own exit handlers.
        else:
            self._journal = Journal(folder)
        self._judge = Judge(self._journal, self._opening.started, self._opening.opened)
        self._adopt_handles()

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        """Inside, no other rank makes this rank's writes, so they go to the disk."""
        before, self.view.alone = self.view.alone, True
        try:
            yield
        finally:
            self.view.alone = before

    def settle(self) -> None:
        """A collective. Afterwards every rank reads the same files, but for those that it has open."""
        if isinstance(self.view, Overlay):
            self.view.notes.extended.clear()
        self.tidy()

    def tidy(self) -> None:
        """Likewise, but a rank also keeps its copies of the files that it appends to."""
        self._settle(drops=True, final=False)

    def share(self) -> None:
        """Right after a collective. If a rank has written something new, the others can now read it."""
        if self._lockstep.has_flags():
            self._settle(drops=False, final=False)

    def finish(self) -> None:
        """A collective, at the end of the job."""
        self._settle(drops=True, final=True)
        with untouched(), self.view.lock:
            self._stop()
            aside = self._layer.aside if self._layer else {}
            kept = leftovers.empty(self._layer, self._opening) if self._layer else []
            for path, verdict in aside.items():
                if verdict.other:
                    _links().make(path, verdict.other)
            if self._layer is None:
                leftovers.leave(self._root)
        found = [(path, next(aside[top] for top in upwards(path) if top in aside)) for path in kept]
        ranks = self._lockstep.gather(_WHAT, found)
        if self._lockstep.rank == 0:
            self._report([pair for pairs in ranks.values() for pair in pairs])

    def abandon(self) -> None:
        """For a job that has failed. Any thread may call this."""
        with untouched(), self.view.lock:
            if not self.view.closed:
                if isinstance(self.view, Overlay) and self._layer:
                    leftovers.rescue(self._layer, self.view.notes, self._journal, self._opening)
                else:
                    leftovers.leave(self._root)
                self._stop()

    def _adopt_handles(self) -> None:
        """A collective. A log that every rank has opened before the job is rank 0's from now on."""
        view = self.view
        ranks = self._lockstep.gather(
            "open the files", set(filter(view.scope.covers, holders.being_written())), True
        )
        shared = ranks[0] & (
            ranks[self._lockstep.rank] if self._layer else set().union(*list(ranks.values())[1:])
        )
        for path, file in holders.handles(shared):
            if isinstance(view, Overlay) and not is_declared(path):
                holders.move_handle(file.fileno(), view.write(path, "update"))
            elif not self._layer:
                view.write(path, "append")

    def _stop(self) -> None:
        self._lockstep.raises_flag = bool
        self._journal.close()
        self.view.closed = True
        if isinstance(self.view, Recorder):
            self.view.close()
        elif self._layer and (here := self.view.meant(cwd := _real_cwd(self._root))) != cwd:
            top = next((top for top in upwards(here) if top in self._layer.aside), None)
            here = self._layer.aside[top].other + here[len(top) :] if top else here
            os.chdir(here if os.path.isdir(here) else self._opening.start)

    def _settle(self, drops: bool, final: bool) -> None:
        view, layer = self.view, self._layer
        with untouched():
            request = None
            if isinstance(view, Overlay) and layer:
                with view.lock:
                    request = _Request(layer.claims(), list(view.below.moved) if drops else [])
            requests = self._lockstep.gather(_WHAT, request)
            if 0 not in requests:  # It has finished, and judges at the end of the job.
                return
            if isinstance(view, Recorder) and drops:
                view.start_over()
            if isinstance(view, Overlay):
                view.notes.pending = False
            if not any(found and (found.claims or found.moved) for found in requests.values()):
                return
            answers = None if layer else {rank: self._answer(rank, r) for rank, r in requests.items() if r}
            answers = self._lockstep.broadcast(_WHAT, answers)
            if isinstance(view, Overlay) and layer:
                with view.lock:
                    answer = answers[self._lockstep.rank]
                    layer.apply(answer.decided, drops, final)
                    _uncover(view, answer.moved.items())
            self._lockstep.any(_WHAT, False)

    def _answer(self, rank: int, request: _Request) -> _Answer:
        for path in request.moved:
            if os.path.isfile(path) and not self._judge.has_changed(path):
                self._unmoved.append(f"Rank {rank} has removed or renamed {path}")
        return _Answer(
            self._judge.decide(rank, request.claims),
            {path: verdicts.signature(path) for path in request.moved},
        )

    def _report(self, kept: list[tuple[str, Verdict]]) -> None:
        aside = self._opening.aside
        if twins := [verdict.other for _, verdict in kept if verdict.other]:
            self._say(
                f"each rank named its {twins[0]} from the clock. What differs in the others' is in {aside}"
            )
        if clashes := [path for path, verdict in kept if not verdict.other]:
            warn(
                f"{clashes[0]} was written twice, with different content, and neither seems to be a copy. The "
                f"higher rank's version ({len(clashes)} such file(s) in all) is in {aside}. Give each its own name."
            )
        if self._unmoved:
            warn(
                f"{self._unmoved[0]}, and rank 0 has not, so it is still there. If one rank is meant to change a "
                "file, pass its Path to hvdrl.local() first."
            )


def _uncover(view: Overlay, paths: Iterable[tuple[str, Signature]]) -> None:
    """Unless this host has a disk of its own, on which rank 0 has changed nothing."""
    for path, signature in paths:
        if verdicts.signature(path) == signature:
            view.below.moved.pop(path, None)


def _real_cwd(otherwise: str) -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return otherwise
