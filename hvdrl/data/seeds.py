"""One rule: outside a training every rank draws the same numbers, and inside one its own."""

import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.frames import call_site, user_frames
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import streams
from hvdrl.data.ledger import Ledger
from hvdrl.data.streams import Stream, derive
from hvdrl.host import trial

T = TypeVar("T")

# For the process, so that a script gets the same numbers from one job as from a job for each training.
_ledger = Ledger()


def _entropy() -> bytes:
    """A sweep's trial has to be repeatable even where its script gives no seed."""
    seed = found.seed if (found := trial.current()) else None
    return secrets.token_bytes(32) if seed is None else str(seed).encode()


class Seeds:
    """Decides what each seed becomes on this rank, and moves the random streams apart and together."""

    def __init__(self, group: Group, state: JobState) -> None:
        """A collective."""
        self.in_child = False
        self.lent = 0
        """How many blocks of `shared` are open."""
        self._group = group
        self._state = state
        self._early: list[Stream] | None = None  # During a pause: the streams that were seeded alike.
        self._seeded_vector_envs: set[int] = set()
        self._fresh = WeakIdKeyDictionary()
        self._fresh_count = 0
        self._draws: Counter[bytes] = Counter()
        _ledger.add(streams.global_streams())
        own = (_ledger.lead(), _entropy(), time.time_ns()) if group.rank == 0 else None
        leaders, self._entropy, self.opened_ns = group.broadcast("share the random streams", own, True)
        if group.rank:
            _ledger.follow({name: states for name, states in leaders.items() if name < 0})

    @property
    def apart(self) -> bool:
        """Whether a seed that is given now should lead to this rank's own numbers."""
        return self._state.training and not self.lent and self._early is None

    def part(self, found: Iterable[Stream], search: bool) -> None:
        """Each rank goes its own way, with these streams too. A `search` of the heap takes about 0.1 s."""
        _ledger.add([*(streams.existing() if search else ()), *found])
        _ledger.part(self._group.rank)
        self._early, self._fresh_count = None, 0
        self._fresh.clear()

    def rewind(self) -> None:
        """Come together at the numbers that the ranks had when they parted. It waits for no other rank."""
        self.end_pause()
        _ledger.rewind()

    def reunite(self) -> None:
        """A collective. Come together at rank 0's numbers."""
        self._early = None
        own = (_ledger.lead(), self._draws) if self._group.leads else None
        leaders, self._draws = self._group.broadcast("share the random streams", own)
        if not self._group.leads:
            _ledger.follow(leaders)

    def pause(self) -> None:
        """In a training: take seeds as they are given until `end_pause`. The other streams stay apart."""
        if self._early is None:
            self._early = []

    def end_pause(self) -> None:
        early, self._early = self._early, None
        if early is not None:
            _ledger.part(self._group.rank, early)

    def seed(
        self, apply: Callable[[Any], T], seed: Any, seeded: Callable[[T], Sequence[Stream]], own: bool = False
    ) -> T:
        """Call `apply` with what the seed should be. `seeded` names the streams that it starts.

        A seed that is `own` was computed from the rank, and stays as it is.
        """
        if seed is None and self.in_child:  # Forked siblings would all count alike.
            return apply(None)
        if own:
            log.debug("seeds: the seed at %s is left as it is, since that code knows of ranks", call_site())
        result = apply(self.unseeded() if seed is None else seed)
        commons = [streams.state(stream) for stream in seeded(result)]
        if self.apart and not own and (seed is None or self._group.rank):
            result = apply(None if seed is None else derive(seed, self._group.rank))
        for stream, common in zip(seeded(result), commons, strict=True):
            _ledger.seeded(stream, common, self.apart, own)
            if self._early is not None:
                self._early.append(stream)
        return result

    def adopt(self, stream: Stream, own: bool = False) -> None:
        """Take in a stream that was seeded out of hvdrl's sight."""
        if stream not in _ledger:
            _ledger.seeded(stream, streams.state(stream), left_alone=own)
            if self._early is not None:
                self._early.append(stream)
            elif self.apart:
                _ledger.part(self._group.rank, [stream])

    def for_rank(self, seed: Any) -> Any:
        """What a seed should be on this rank, for a generator that is out of reach."""
        return (
            derive(seed, self._group.rank) if self.apart and self._group.rank and seed is not None else seed
        )

    def for_workers(self, envs: Any, seed: Any) -> Any:
        """The same for a vector environment's `reset`. Its workers may have started before training did."""
        if seed is None and not self._state.training and id(envs) not in self._seeded_vector_envs:
            seed = self.unseeded()
        elif seed is not None:
            seed = [*map(self.for_rank, range(seed, seed + envs.num_envs) if isinstance(seed, int) else seed)]
        self._seeded_vector_envs.add(id(envs))
        return seed

    def fresh(self, owner: object) -> int | None:
        """A seed for something whose generators are out of reach, as in worker processes.

        It is given once per owner and training, and only where those generators should differ from rank 0's.
        It follows from torch's stream, which a script has to seed anyway if it is to repeat itself.
        """
        if not (self.apart and self._group.rank) or self.in_child or owner in self._fresh:
            return None
        self._fresh[owner] = True
        self._fresh_count += 1
        origin = streams.name_of(_ledger.common(torch.default_generator))
        return derive([origin, self._fresh_count], self._group.rank, 31)

    def unseeded(self) -> int:
        """A seed in place of none, which is the same on every rank."""
        return int.from_bytes(self.chance(4), "little")

    def chance(self, count: int) -> bytes:
        """Random bytes that are the same on every rank.

        Draws are counted for each call stack, so those that one rank makes alone do not shift the others.
        """
        stack = repr([(frame.f_code.co_name, frame.f_lineno) for frame in user_frames()]).encode()
        place = hashlib.blake2s(stack).digest()
        self._draws[place] += 1
        return hashlib.shake_256(self._entropy + place + str(self._draws[place]).encode()).digest(count)

    @contextmanager
    def alike(self, stream: Stream) -> Iterator[None]:
        """Inside, this stream gives the same numbers on every rank. It waits for no other rank."""
        if not self._state.training or self.lent or self._state.suspended or stream in (self._early or ()):
            yield
            return
        log.debug("seeds: the split at %s is drawn alike on all ranks", call_site())
        own, common = streams.state(stream), _ledger.common(stream)
        streams.set_state(stream, common)
        try:
            yield
        finally:
            _ledger.advance(stream, streams.state(stream))
            if streams.name_of(own) != streams.name_of(common):
                streams.set_state(stream, own)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """A collective. Inside, every rank draws from rank 0's streams. Afterwards each goes on with its own."""
        own = self._borrow()
        self.lent += 1
        try:
            yield
        finally:
            self.lent -= 1
            if self._state.training and not self.lent:
                for stream, state in own:
                    streams.set_state(stream, state)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """A collective, around work that the ranks do not all do, after which they must still draw alike."""
        yield
        together = not self._state.training or self.lent
        if self._group.all("share the random streams", together, everyone=True):
            self._borrow()

    def _borrow(self) -> list[tuple[Stream, Any]]:
        own = (_ledger.read(), self._draws) if self._group.rank == 0 else None
        leaders, self._draws = self._group.broadcast("share the random streams", own, everyone=True)
        return _ledger.borrow(leaders) if self._group.rank else []
