"""Gives a rank its view, and settles what the ranks have written when they meet. No collective hides in a write."""

import atexit
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from hvdrl.base import asked
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import Lockstep
from hvdrl.files import holders, scope
from hvdrl.files.below import exists
from hvdrl.files.journal import ALONE, Journal
from hvdrl.files.layer import Layer, unused
from hvdrl.files.overlay import Overlay
from hvdrl.files.scope import untouched, upwards
from hvdrl.files.view import CLOSED, MIRRORED, Recorder
from hvdrl.host import scratch

_WHAT = "settle the files"


class _Request(NamedTuple):
    """What a rank above 0 brings to a meeting."""

    layer: Layer
    claims: list[str]
    """The paths that may be its own."""
    lines: dict[str, list[bytes]]
    removed: list[str]
    may_remove: bool
    lacking: list[str]
    """The paths that its host does not have, as when the hosts share no disk."""


class _Answer(NamedTuple):
    own: list[str]
    joined: list[str]
    """The files that now have its lines."""
    gone: dict[str, bool]
    """The paths that it has removed and rank 0 has changed, each with whether it exists there."""


class Files:
    """Building one is a collective."""

    def __init__(self, lockstep: Lockstep, state: JobState, refresh: Callable[[], None]) -> None:
        """`refresh` brings it up to date whether a training is under way."""
        self._lockstep, self._state, rank = lockstep, state, lockstep.rank
        covered, now = scope.Scope(), time.time()
        folder = scratch.for_rank()
        self.view: Recorder | Overlay
        if rank == 0:
            self.view, self._journal = Recorder(folder, covered, lockstep.rounds), Journal(folder)
        journal, self._opened = lockstep.broadcast("open the files", (folder, now), True)
        home = covered.start if os.access(covered.start, os.W_OK) else covered.temporary
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._opened))
        self._aside = os.path.join(home, scope.ASIDE, f"{stamp}-{int(self._opened % 1 * 1e6):06d}")
        if rank:
            self.view = Overlay(folder, covered, lockstep.rounds, f"{self._aside}/rank{rank}", journal, now)
            self._journal = self.view.below.journal
        self.view.appends.refresh = refresh
        self._has_worked_alone = False  # Since the ranks last met.
        self._joined: set[str] = set()
        self._removed: list[str] = []
        lockstep.raises_flag = self._has_news
        self._adopt_handles()

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        """Inside, no other rank makes this rank's writes, so they go to the disk."""
        before, self.view.alone, self._has_worked_alone = self.view.alone, True, True
        try:
            yield
        finally:
            self.view.alone = before

    def share(self) -> None:
        """Right after a collective, which a script may take for a barrier."""
        self.view.appends.refresh()
        if self._lockstep.has_flags():
            self.meet()

    def meet(self, fully: bool = False, last: bool = False) -> None:
        """A collective. To meet `fully` is to look at all of a layer, and not only at this process's new writes."""
        view, lockstep = self.view, self._lockstep
        if not lockstep.any(_WHAT, lockstep.rank == 0):  # It has finished, and judges at the end of the job.
            return
        with untouched(), view.lock:
            written, view.written, self._has_worked_alone = view.written, {}, False
            view.appends.flush() if last else None
            lines = view.appends.take() if asked.number or asked.shard else {}
            if isinstance(view, Overlay):
                own: Any = self._request(view, written, lines, fully, last)
            else:
                view.journal.drop_images()
                own = _newer(written, lockstep.rounds())
        newer, *requests = lockstep.gather(_WHAT, own).values()
        answers = {}
        with untouched():
            if any(
                request.claims or request.lines or request.removed or request.lacking for request in requests
            ):
                answers = lockstep.broadcast(
                    _WHAT, isinstance(view, Recorder) and self._judge(view, requests, lines)
                )
            if isinstance(view, Overlay):
                with view.lock:
                    self._follow(view, answers.get(view.root, _Answer([], [], {})), newer, written, fully)
        if answers:
            lockstep.any(_WHAT, False)

    def finish(self) -> None:
        """A collective, at the end of the job."""
        self.meet(fully=True, last=True)
        with untouched(), self.view.lock:
            ranks = self._lockstep.gather(_WHAT, self._close())
        kept = [path for paths in ranks.values() for path in paths] + self._removed
        if kept and self._lockstep.rank == 0:
            example = os.path.relpath(kept[0], self.view.scope.start)
            hint = ". Results for a shard need a file of their own, or lines that are appended" * asked.shard
            self._state.note(
                "files", f"{len(kept)} of the other ranks, such as {example}, are kept in {self._aside}{hint}"
            )

    def abandon(self) -> None:
        """For a job that has failed. Rank 0 may be behind, so no real file is replaced. Any thread may call this."""
        view = self.view
        with untouched(), view.lock:
            if view.flags[CLOSED]:
                return
            try:
                for path in self._claims(view, {}, fully=True) if isinstance(view, Overlay) else ():
                    if not (exists(path) or self._journal.find(path)):
                        view.layer.put_in_place(path)  # type: ignore[union-attr]
                said = self._close() and f"rank {self._lockstep.rank}'s files are kept in {self._aside}."
            except OSError as error:
                said = f"rank {self._lockstep.rank}'s files stay in {self._aside} ({error})."
        if said:
            print(f"hvdrl: {said}", file=sys.__stderr__, flush=True)

    def _has_news(self) -> bool:
        view, knows = self.view, asked.number or asked.shard
        if isinstance(view, Recorder):
            return bool(view.written) and (knows or asked.main or self._has_worked_alone)
        return bool(knows and (view.written or view.removed or view.appends))

    def _claims(self, view: Overlay, written: dict[str, int], fully: bool) -> list[str]:
        """A script that knows neither its rank nor a shard cannot mean a file to be one rank's own."""
        tops = [*scope.declared, *(([""] if fully else written) if asked.number or asked.shard else ())]
        twins = {folder for folder in scope.silenced if not exists(folder)}
        found = dict(pair for top in tops for pair in view.layer.walk(top))
        return [
            path
            for path, is_folder in found.items()
            if twins.isdisjoint(upwards(path))
            and not (exists(path) if is_folder else view.layer.is_placeholder(path))
            if asked.number or asked.shard or is_folder or self._is_in_a_real_folder(path)
        ]

    def _is_in_a_real_folder(self, path: str) -> bool:
        return not self._journal.exists or os.path.isdir(os.path.dirname(path))

    def _request(
        self, view: Overlay, written: dict[str, int], lines: dict[str, list[bytes]], fully: bool, last: bool
    ) -> _Request:
        removed, view.removed = view.removed, set()
        if fully:
            removed = {f"{folder}/{name}" for folder, names in view.below.hidden.items() for name in names}
        elsewhere = view.layer.walk() if last and not self._journal.exists else ()
        return _Request(
            view.layer,
            self._claims(view, written, fully),
            {path: own for path, own in lines.items() if exists(view.root + path)},
            sorted(removed),
            fully and (asked.number or asked.shard),
            [path for path, _ in elsewhere if not exists(path)],
        )

    def _judge(
        self, view: Recorder, requests: list[_Request], own: dict[str, list[bytes]]
    ) -> dict[str, _Answer]:
        """On rank 0. The answers go by the ranks' layers."""
        answers, seen = {}, {path: Counter(lines) for path, lines in own.items()}
        appenders = Counter(path for request in requests for path in request.lines)
        for layer, claims, lines, removed, may_remove, lacking in requests:
            for path in removed if may_remove else ():
                if exists(path) and not self._has_changed(path):
                    os.makedirs(os.path.dirname(kept := unused(layer.place_aside(path))), exist_ok=True)
                    shutil.move(path, kept)
                    self._removed.append(path)
            mine = [path for path in claims if appenders[path] < 2 and self._is_free(view, path, layer.root)]
            view.owners |= dict.fromkeys(mine, layer.root)
            joined = [path for path in lines if path not in mine]
            for path in joined:
                known = seen.setdefault(path, Counter())
                new = Counter(lines[path]) - known
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(view.write(path, "append"), "ab") as file:
                    file.writelines(line for line in lines[path] if line in new)
                known += new
            gone = {path: exists(path) for path in removed if self._has_changed(path) or not exists(path)}
            answers[layer.root] = _Answer(mine + [path for path in lacking if exists(path)], joined, gone)
        return answers

    def _has_changed(self, path: str) -> bool:
        """Whether rank 0 has written or removed it, in code that all ranks run."""
        change = self._journal.find(path)
        return bool(change and change.round != ALONE) or not self._journal.trees.isdisjoint(upwards(path))

    def _is_free(self, view: Recorder, path: str, layer: str) -> bool:
        """Something that hvdrl does not see may have written it in this job, too."""
        if self._has_changed(path) or view.owners.get(path, layer) != layer:
            return False
        is_known = path in view.owners or self._journal.find(path)
        return bool(is_known) or not exists(path) or os.lstat(path).st_ctime < self._opened

    def _follow(
        self, view: Overlay, answer: _Answer, newer: dict[str, int], written: dict[str, int], fully: bool
    ) -> None:
        layer = view.layer
        for path in answer.own:
            log.debug("files: %s is this rank's own, and is put in place", path)
            if view.keeper:
                view.keeper.keep(path, removed=not os.path.islink(path))
            with suppress(FileNotFoundError):
                layer.put_in_place(path)
            view.placed.add(path)
            view.below.reveal(path)
        for path, there in answer.gone.items():
            if exists(path) == there:  # Or this host has a disk of its own.
                view.below.reveal(path)
        self._joined.update(answer.joined)
        replaced = [path for path, round in newer.items() if round == ALONE or written.get(path) != round]
        still_open = view.appends.flush() if replaced or answer.joined else set()
        for path in {*replaced, *answer.joined} - still_open:
            if exists(path) or self._journal.exists:
                view.below.reveal(path)
                if os.path.isfile(view.root + path) and os.path.realpath(view.root + path).startswith(
                    view.root
                ):
                    layer.retire(path, of_lines=path in self._joined)
        for path in written:
            layer.share_space(path)
        if fully and view.flags[MIRRORED] and not holders.held(view.root):
            for path, is_folder in layer.walk():  # They may be out of date now.
                if not is_folder and layer.is_placeholder(path):
                    os.unlink(view.root + path)
            view.flags[MIRRORED] = False

    def _adopt_handles(self) -> None:
        """A collective. A log that every rank has opened before the job is rank 0's from now on."""
        view = self.view
        own = set(filter(view.scope.covers, holders.being_written()))
        first, *others = self._lockstep.gather("open the files", own, True).values()
        for path, file in holders.handles(
            first & (own if isinstance(view, Overlay) else set().union(*others))
        ):
            if isinstance(view, Recorder):
                view.write(path, "append")
            elif not scope.is_declared(path):
                holders.move_handle(file.fileno(), view.write(path, "update"))

    def _close(self) -> list[str]:
        """Returns the paths that are kept aside."""
        view = self.view
        view.flags[CLOSED], self._lockstep.raises_flag = True, bool
        self._journal.close()
        shutil.rmtree(str(view.folder), ignore_errors=True)
        if isinstance(view, Recorder):
            view.journal.close()
            return []
        layer, here = view.layer, view.meant(os.path.realpath("/proc/self/cwd"))
        view.appends.flush()
        for path, is_folder in list(layer.walk()):
            if not is_folder:
                layer.retire(path, of_lines=path in self._joined)
            elif not exists(path) and os.path.isdir(os.path.dirname(path)):
                _link_until_exit(path, layer.place_aside(path))
        if os.path.realpath("/proc/self/cwd").startswith(view.root):
            os.chdir(here if os.path.isdir(here) else view.scope.start)
        shutil.rmtree(view.root, ignore_errors=True)
        _remove_if_empty(self._aside)
        return layer.kept


def _newer(written: dict[str, int], rounds: int) -> dict[str, int]:
    """What rank 0 has written for the others: alone, or just before they met, in a script that tells them apart."""
    tells = asked.number or asked.shard or asked.main
    return {
        path: round for path, round in written.items() if round == ALONE or (tells and round >= rounds - 2)
    }


def _link_until_exit(path: str, target: str) -> None:
    """Code after the job may still use a folder that only this rank has made, as one that is named from the clock."""

    def remove(pid: int) -> None:
        if os.getpid() == pid and os.path.islink(path):
            os.unlink(path)
            _remove_if_empty(target)

    with suppress(FileExistsError):  # Another rank has had the same name.
        os.symlink(target, path)
        os.makedirs(target, exist_ok=True)
        atexit.register(remove, os.getpid())


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        for path in (path for path in upwards(folder) if scope.ASIDE in path):
            os.rmdir(path)
