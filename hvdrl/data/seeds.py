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

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import streams
from hvdrl.data.given import GivenSeeds, site
from hvdrl.data.ledger import Ledger
from hvdrl.data.streams import Stream, derive
from hvdrl.host import trial

T = TypeVar("T")

# For the process, so that a script gets the same numbers from one job as from a job for each training.
ledger = Ledger()


def _entropy() -> bytes:
    """A sweep's trial has to be repeatable even where its script gives no seed."""
    seed = found.seed if (found := trial.current()) else None
    return secrets.token_bytes(32) if seed is None else str(seed).encode()


class Seeds:
    """Decides what each seed becomes on this rank, and moves the random streams apart and together."""

    def __init__(self, group: Group, state: JobState) -> None:
        """A collective."""
        self.in_child = False
        self.sharing = 0
        """How many blocks of `shared` are open."""
        self._group = group
        self.given = GivenSeeds(group)
        self._searched = False
        self._state = state
        self._held: list[Stream] | None = None  # During a pause: the streams that were seeded alike.
        self._seeded_vector_envs: set[int] = set()
        self.fresh_owners = WeakIdKeyDictionary()
        self.fresh_count = 0
        self.alike_envs = WeakIdKeyDictionary()
        """The environments whose evaluation has given all ranks the same results."""
        self.draws: Counter[int] = Counter()
        ledger.add(streams.global_streams())
        own = (ledger.lead(), _entropy(), time.time_ns()) if group.rank == 0 else None
        leaders, self._entropy, self.opened_ns = group.broadcast("share the random streams", own, True)
        if group.rank:
            ledger.follow({name: states for name, states in leaders.items() if name < 0})

    @property
    def apart(self) -> bool:
        """Whether a seed that is given now should lead to this rank's own numbers."""
        return self._state.training and not self.sharing and self._held is None

    def part(self, found: Iterable[Stream]) -> None:
        """Each rank goes its own way, with these streams too. The first time, the heap is searched for others."""
        ledger.add([*(() if self._searched else streams.existing()), *found])
        ledger.part(self._group.rank)
        self._held, self.fresh_count, self._searched = None, 0, True
        self.fresh_owners.clear()
        self.given.forget_training()

    def compare(self) -> None:
        """A collective, which shows whether the seeds since the last one differ between ranks."""
        ledger.take_in(self.given.compare(), self._group.rank)

    def spare_unused(self, wanted: bool) -> None:
        """A collective, in a training whose end no call will show. See `Ledger.spare`."""
        own = ledger.unused() if wanted and self._group.rank == 0 else None
        if names := self._group.gather("find the unused streams", own).get(0):
            ledger.spare(names, self._group.rank)

    def move_on(self) -> None:
        """Come together at new numbers. It waits for no other rank."""
        self.end_pause()
        ledger.move_on()

    def reunite(self) -> None:
        """A collective. Come together at rank 0's numbers."""
        self._held = None
        own = (ledger.lead(), self.draws) if self._group.leads else None
        leaders, self.draws = self._group.broadcast("share the random streams", own)
        if not self._group.leads:
            ledger.follow(leaders)

    def pause(self) -> None:
        """In a training: take seeds as they are given until `end_pause`. The other streams stay apart."""
        if self._held is None:
            self._held = []

    def end_pause(self) -> None:
        early, self._held = self._held, None
        if early is not None:
            ledger.part(self._group.rank, early)

    def seed(
        self, apply: Callable[[Any], T], seed: Any, seeded: Callable[[T], Sequence[Stream]], owner: object
    ) -> T:
        """Call `apply` with what the seed should be. `seeded` names the streams that it starts for the `owner`."""
        if seed is None and self.in_child:  # Forked siblings would all count alike.
            return apply(None)
        result = apply(self.unseeded() if seed is None else seed)
        started = list(seeded(result))
        commons = [streams.state(stream) for stream in started]
        is_task = seed is not None and self.apart and self.given.is_repeated(seed, started, owner)
        if is_task and any(stream in streams.global_streams(False) for stream in started):
            self.pause()  # Or the rest of the training would draw alike too.
        differs = seed is not None and not is_task and self.given.differs(seed, started)
        if is_task or differs:
            log.debug("seeds: the seed at %s is left as it is", call_site())
        elif self.apart and (seed is None or self._group.rank):
            result = apply(None if seed is None else derive(seed, self._group.rank))
        for stream, common in zip(seeded(result), commons, strict=True):
            ledger.seeded(stream, common, self.apart, differs)
            if self._held is not None:
                self._held.append(stream)
        return result

    def adopt(self, stream: Stream) -> None:
        """Take in a stream that was seeded out of hvdrl's sight."""
        if stream not in ledger:
            state = streams.state(stream)
            has_seed = not isinstance(stream, torch._C.Generator)  # torch's get theirs after they are made.
            ledger.seeded(
                stream, state, left_alone=has_seed and self.given.differs(streams.name_of(state), [stream])
            )
            if self._held is not None:
                self._held.append(stream)
            elif self.apart:
                ledger.part(self._group.rank, [stream])

    def for_rank(self, seed: Any) -> Any:
        """What a seed should be on this rank, for a generator that is out of reach."""
        if seed is None or not (self.apart and self._group.rank) or self.given.is_repeated(seed, [], None):
            return seed
        return derive(seed, self._group.rank)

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
        if not (self.apart and self._group.rank) or self.in_child or owner in self.fresh_owners:
            return None
        self.fresh_owners[owner] = True
        self.fresh_count += 1
        origin = streams.name_of(ledger.common(torch.default_generator))
        return derive([origin, self.fresh_count], self._group.rank, 31)

    def unseeded(self) -> int:
        """A seed in place of none, which is the same on every rank."""
        return int.from_bytes(self.shared_bytes(4), "little")

    def shared_bytes(self, count: int) -> bytes:
        """Random bytes that are the same on every rank.

        Draws are counted for each call stack, so those that one rank makes alone do not shift the others.
        """
        self.draws[place := site()] += 1
        return hashlib.shake_256(self._entropy + f"{place} {self.draws[place]}".encode()).digest(count)

    @contextmanager
    def alike(self, stream: Stream) -> Iterator[None]:
        """Inside, this stream gives the same numbers on every rank. It waits for no other rank."""
        if not self._state.training or self.sharing or self._state.suspended or stream in (self._held or ()):
            yield
            return
        log.debug("seeds: the split at %s is drawn alike on all ranks", call_site())
        own, common = streams.state(stream), ledger.common(stream)
        streams.set_state(stream, common)
        try:
            yield
        finally:
            ledger.advance(stream, streams.state(stream))
            if streams.name_of(own) != streams.name_of(common):
                streams.set_state(stream, own)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """A collective. Inside, every rank draws from rank 0's streams. Afterwards each goes on with its own."""
        own = self._borrow()
        self.sharing += 1
        try:
            yield
        finally:
            self.sharing -= 1
            if self._state.training and not self.sharing:
                for stream, state in own:
                    streams.set_state(stream, state)

    @contextmanager
    def alike_afterwards(self) -> Iterator[None]:
        """A collective, around work that the ranks do not all do, after which they must still draw alike."""
        yield
        together = not self._state.training or self.sharing
        if self._group.all("share the random streams", together, everyone=True):
            self._borrow()

    def _borrow(self) -> list[tuple[Stream, Any]]:
        own = (ledger.read(), self.draws) if self._group.rank == 0 else None
        leaders, self.draws = self._group.broadcast("share the random streams", own, everyone=True)
        if not self._state.training:
            ledger.unite_globals()
        return ledger.borrow(leaders) if self._group.rank else []
