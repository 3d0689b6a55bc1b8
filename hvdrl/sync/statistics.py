"""The job's normalisers, in this process and in environment workers, and what each rank has added to them."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.messages import log
from hvdrl.base.objects import reference
from hvdrl.comm.group import Group
from hvdrl.host.workers import Workers
from hvdrl.sync import local, normalisers
from hvdrl.sync.normalisers import Moments
from hvdrl.sync.walk import walk


@dataclass
class _History:
    start: Moments | None = None
    """What it held when it was last loaded, or when the ranks parted. If all ranks agree on that, it counts once."""
    left: object = None
    """Stands for the count after the latest update. Any other count was put there from outside."""


class _Remote:
    """Stands for a normaliser in a worker process."""

    count: Any
    mean: Any
    var: Any


class Statistics:
    """Merges the normalisers that every rank has."""

    def __init__(self, group: Group, workers: Workers) -> None:
        self._group = group
        self._workers = workers
        self._tracked: dict[
            str, tuple[Callable[[], Any], Moments | None]
        ] = {}  # With what the ranks last agreed on.
        self._rounds = 0
        self._histories = WeakIdKeyDictionary()
        self._remotes = WeakIdKeyDictionary()  # By vector environment, then by process and path.

    def track(self, things: Mapping[str, Any]) -> None:
        """A collective."""
        known = {id(ref()) for ref, _ in self._tracked.values()} | local.ids()
        new = {path: thing for path, thing in self._among(things) if id(thing) not in known}
        ranks = self._group.gather(
            "compare normalisers", (self._rounds, {p: normalisers.read(n) for p, n in new.items()})
        )
        self._rounds = 1 + max(rounds for rounds, _ in ranks.values())
        for path, thing in new.items():
            if all(path in found for _, found in ranks.values()):
                own = ranks[self._group.rank][1][path]
                agreed = all(own.equals(found[path]) for _, found in ranks.values())
                self._tracked[f"{self._rounds}:{path}"] = reference(thing), own if agreed else None
                log.debug("normaliser: %s is merged at each check", path)

    def merge(self) -> None:
        """A collective."""
        busy = {
            id(remote)
            for envs in list(self._remotes)
            if not self._pull(envs)
            for remote in self._remotes[envs].values()
        }
        busy |= local.ids()
        self._tracked = {key: entry for key, entry in self._tracked.items() if entry[0]() is not None}
        alive = {key: thing for key, (ref, _) in self._tracked.items() if id(thing := ref()) not in busy}
        own = {key: (normalisers.read(n), self._start(n), self._tracked[key][1]) for key, n in alive.items()}
        ranks = self._group.gather("merge normalisers", own).values()
        for key, thing in alive.items():
            if all(key in found for found in ranks):
                now, starts, bases = zip(*(found[key] for found in ranks), strict=True)
                if all(start.equals(starts[0]) for start in starts):
                    bases = starts
                normalisers.write(thing, normalisers.merge_since(bases, now))
                self._agree(key, thing)
        for envs, remotes in list(self._remotes.items()):
            if remotes:
                self._workers.run(
                    envs, partial(_write_all, {key: normalisers.read(n) for key, n in remotes.items()})
                )

    def rebase(self, things: Mapping[str, Any]) -> None:
        """These have just been overwritten with the leader's."""
        ids = set(map(id, things.values()))
        for key, (ref, _) in self._tracked.items():
            if id(ref()) in ids:
                self._agree(key, ref())

    def note_parting(self, things: Mapping[str, Any]) -> None:
        for _, thing in self._among(things, refresh=True):
            self.note_loaded(thing)

    def note_loaded(self, normaliser: object) -> None:
        if hasattr(type(normaliser), "__weakref__"):
            self._histories[normaliser] = _History(normalisers.read(normaliser))

    def updating(self, normaliser: object, update: Callable[[], Any]) -> Any:
        """Around one of its own updates."""
        if not normalisers.is_normaliser(normaliser):  # It is still being built.
            return update()
        history = self._histories.get(normaliser)
        if history is None or history.left != normalisers.count_mark(normaliser):
            history = self._histories[normaliser] = _History(
                normalisers.read(normaliser), normalisers.count_mark(normaliser)
            )
        result = update()
        history.left = normalisers.count_mark(normaliser)
        return result

    def _start(self, normaliser: object) -> Moments:
        history = self._histories.get(normaliser) if hasattr(type(normaliser), "__weakref__") else None
        if history and history.start and history.left in (None, normalisers.count_mark(normaliser)):
            return history.start
        return normalisers.read(normaliser)

    def _agree(self, key: str, normaliser: object) -> None:
        self._tracked[key] = self._tracked[key][0], normalisers.read(normaliser)
        self.note_loaded(normaliser)

    def _among(self, things: Mapping[str, Any], refresh: bool = False) -> Iterator[tuple[str, Any]]:
        for path, thing in things.items():
            if normalisers.is_normaliser(thing):
                yield path, thing
            elif self._workers.has_them(thing):
                if refresh or thing not in self._remotes:
                    self._pull(thing)
                remotes = self._remotes.get(thing, {})
                yield from (
                    (f"{path}<{place}>{inner}", n) for place, ((_, inner), n) in enumerate(remotes.items())
                )

    def _pull(self, envs: Any) -> bool:
        """Returns whether the workers could be asked. Those that have no normaliser are asked only once."""
        if self._remotes.get(envs) == {}:
            return True
        answers = self._workers.run(envs, _read_all)
        for found in answers or ():
            for key, moments in found.items():
                remote = self._remotes.setdefault(envs, {}).setdefault(key, _Remote())
                remote.count, remote.mean, remote.var = moments
        if answers is not None:
            self._remotes.setdefault(envs, {})
        return answers is not None


def _in_worker(env: object) -> dict[tuple[int, str], Any]:
    return {(os.getpid(), path): n for path, n in walk([("", env)]).items() if normalisers.is_normaliser(n)}


def _read_all(env: object) -> dict[tuple[int, str], Moments]:
    return {key: normalisers.read(normaliser) for key, normaliser in _in_worker(env).items()}


def _write_all(merged: Mapping[tuple[int, str], Moments], env: object) -> None:
    for key, normaliser in _in_worker(env).items():
        if key in merged:
            normalisers.write(normaliser, merged[key])
