"""The job's normalisers, in this process and in environment workers, and what each rank has added to them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.messages import log
from hvdrl.base.objects import reference
from hvdrl.comm.group import Group
from hvdrl.host.workers import Workers
from hvdrl.sync import local, normalisers
from hvdrl.sync.moments import MomentsRider
from hvdrl.sync.normalisers import Moments
from hvdrl.sync.walk import walk

_STRIKES = 3  # Times that one may be changed from outside before it is merged only at reviews.


@dataclass
class _History:
    start: Moments | None = None
    """What it held when it was last loaded, or when the ranks parted. If all ranks agree on that, it counts once.

    None if it has only taken samples since its rider stored it.
    """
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
        self.spares_workers = False
        """While it is set, those in workers are left as they are, so that a checkpoint changes no number."""
        self.has_remotes = False
        self._rounds = 0
        self._riders: dict[str, MomentsRider] = {}
        self._moving: list[str] = []  # Those that have differed between the ranks, and can ride.
        self._strikes: Counter[str] = Counter()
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
                self.has_remotes |= isinstance(thing, _Remote)
                log.debug("normaliser: %s is merged exactly", path)

    def track_modules(self, modules: Iterable[tuple[str, object]]) -> None:
        """A collective."""
        self.track({path: module for path, module in modules if normalisers.is_normaliser(module)})

    def merge(self, sizes: Set[int] = frozenset(), in_workers: bool = True) -> None:
        """A collective. Those whose mean has one of the `sizes` take the leader's moments."""
        in_workers = in_workers and not self.spares_workers
        for key, rider in self._riders.items():
            if key in self._tracked:
                self._tracked[key] = self._tracked[key][0], rider.base()
        busy = {
            id(remote)
            for envs in list(self._remotes)
            if self._remotes[envs] and not (in_workers and self._pull(envs))
            for remote in self._remotes[envs].values()
        }
        busy |= local.ids()
        self._tracked = {key: entry for key, entry in self._tracked.items() if entry[0]() is not None}
        alive = {key: thing for key, (ref, _) in self._tracked.items() if id(thing := ref()) not in busy}
        own = {
            key: (*self._progress(key, normaliser), self._strikes[key]) for key, normaliser in alive.items()
        }
        ranks = self._group.gather("merge normalisers", own)
        self._moving, was_moving = [], self._moving
        for key, thing in alive.items():
            if all(key in found for found in ranks.values()):
                now, starts, bases, strikes = zip(*(found[key] for found in ranks.values()), strict=True)
                if all(start.equals(starts[0]) for start in starts):
                    bases = starts
                leaders = ranks[self._group.leader][key][0]
                merged = leaders if leaders.mean.size in sizes else normalisers.merge_since(bases, now)
                normalisers.write(thing, merged)
                self._agree(key, thing)
                moves = key in was_moving or not all(found.equals(leaders) for found in now)
                if moves and max(strikes) < _STRIKES and not isinstance(thing, _Remote):
                    self._moving.append(key)
        for envs, remotes in list(self._remotes.items()):
            if remotes and in_workers:
                self._workers.run(
                    envs, partial(_write_all, {key: normalisers.read(n) for key, n in remotes.items()})
                )

    def riders(self, sizes: Set[int]) -> list[MomentsRider]:
        """Just after `merge`. With them, the normalisers that it had to merge are merged at each step."""
        self._riders = {}
        for key in self._moving:
            ref = self._tracked[key][0]
            rider = MomentsRider(ref, partial(self._is_intact, key), partial(self._note_stored, ref))
            if rider.fits:
                rider.follow, self._riders[key] = rider.base().mean.size in sizes, rider
                self._note_stored(ref)
        return list(self._riders.values())

    def stop_riding(self) -> None:
        self._riders, self._moving = {}, []

    def rebase(self, things: Mapping[str, Any]) -> None:
        """These have just been overwritten with the leader's."""
        ids = set(map(id, things.values()))
        for key, (ref, _) in self._tracked.items():
            if id(ref()) in ids:
                self._agree(key, ref())

    def remote_bases(self) -> list[tuple[Any, list[Any]]]:
        """Each vector environment, with what the ranks last agreed on for the normalisers in its workers."""
        bases = {id(ref()): base and tuple(base) for ref, base in self._tracked.values()}
        return [
            (envs, [bases.get(id(own)) for own in found.values()]) for envs, found in self._remotes.items()
        ]

    def resume_remotes(self, envs: Any, bases: Sequence[Any]) -> None:
        """Its workers hold a checkpoint's numbers, which have not been merged since those bases."""
        keys = {id(ref()): key for key, (ref, _) in self._tracked.items()}
        for remote, base in zip(self._remotes.get(envs, {}).values(), bases, strict=False):
            if base and id(remote) in keys:
                self._tracked[keys[id(remote)]] = reference(remote), Moments(*base)
                self._histories[remote] = _History(Moments(*base))

    def note_parting(self, things: Mapping[str, Any]) -> None:
        for _, thing in self._among(things):
            self.note_loaded(thing)

    def note_loaded(self, normaliser: object) -> None:
        if hasattr(type(normaliser), "__weakref__"):
            self._histories[normaliser] = _History(normalisers.read(normaliser))

    def note_learned(self, normaliser: object, start: Moments) -> None:
        """It has only now turned out to be one. It held `start` before its first samples."""
        self._histories[normaliser] = _History(start)

    def calling(self, normaliser: object, arguments: Sequence[Any], call: Callable[[], Any]) -> Any:
        """Around one of its methods. One that gets no samples, or gets the count itself, loads it."""
        history = self._histories.get(normaliser)
        if history is None or history.left != normalisers.count_mark(normaliser):
            history = self._histories[normaliser] = _History(
                normalisers.read(normaliser), normalisers.count_mark(normaliser)
            )
        result = call()
        mark = normalisers.count_mark(normaliser) if normalisers.is_normaliser(normaliser) else None
        if mark != history.left and any(map(normalisers.is_data, arguments)):
            is_given = len(arguments) > 2 and any(
                type(given) is type(mark) and given == mark for given in arguments
            )
            history.left = history.left if is_given else mark
        return result

    def _progress(self, key: str, normaliser: object) -> tuple[Moments, Moments, Moments | None]:
        """What it holds, what it has started from by its own account, and what the ranks last agreed on."""
        agreed, rider = self._tracked[key][1], self._riders.get(key)
        start = agreed if rider and agreed and self._is_as_stored(normaliser) else self._start(normaliser)
        return normalisers.read(normaliser), start, agreed

    def _note_stored(self, ref: Callable[[], Any]) -> None:
        if hasattr(type(normaliser := ref()), "__weakref__"):
            self._histories[normaliser] = _History(None, normalisers.count_mark(normaliser))

    def _is_as_stored(self, normaliser: object) -> bool:
        history = self._histories.get(normaliser) if hasattr(type(normaliser), "__weakref__") else None
        return history is None or history.start is None

    def _is_intact(self, key: str) -> bool:
        normaliser = self._tracked[key][0]() if key in self._tracked else None
        is_intact = normaliser is not None and self._is_as_stored(normaliser)
        self._strikes[key] += not is_intact
        return is_intact

    def _start(self, normaliser: object) -> Moments:
        history = self._histories.get(normaliser) if hasattr(type(normaliser), "__weakref__") else None
        if history and history.start and history.left in (None, normalisers.count_mark(normaliser)):
            return history.start
        return normalisers.read(normaliser)

    def _agree(self, key: str, normaliser: object) -> None:
        self._tracked[key] = self._tracked[key][0], normalisers.read(normaliser)
        if rider := self._riders.get(key):
            rider.rebase()
            self._note_stored(self._tracked[key][0])
        else:
            self.note_loaded(normaliser)

    def _among(self, things: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for path, thing in things.items():
            if normalisers.is_normaliser(thing):
                yield path, thing
            elif self._workers.has_them(thing):
                self._pull(thing)
                remotes = self._remotes.get(thing, {})
                yield from (
                    (f"{path}<{place}>{inner}", n) for place, ((_, inner), n) in enumerate(remotes.items())
                )

    def _pull(self, envs: Any) -> bool:
        """Returns whether the workers could be asked."""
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
