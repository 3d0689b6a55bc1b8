"""One rule: until training starts every rank draws the same numbers, and from then on its own."""

import random
import secrets
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import streams
from hvdrl.data.streams import Globals, Stream, derive

_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)


class Seeds:
    """Decides what each seed becomes on this rank, and forks the random streams when training starts."""

    def __init__(self, group: Group, state: JobState) -> None:
        self.in_child = False
        self.vector_env_types: list[type] = []
        """Those whose instances keep their generators in worker processes."""
        self._group = group
        self._state = state
        self._shared_depth = 0
        self._start_pending = False
        self._forking = False
        self._named: list[tuple[Any, Stream]] = []  # Generators, under names that ranks have in common.
        self._prune_at = 1024
        self._seeded_vector_envs: set[int] = set()
        self._apart = WeakIdKeyDictionary()
        self._entropy = self._share_streams(secrets.randbits(64))
        self._drawn = 0

    def start_training(self) -> None:
        if self._shared_depth:
            self._start_pending = True
        elif not self._state.training:
            log.debug("seeds: training starts at %s, and each rank draws its own numbers", call_site())
            self._state.training = True
            self._named = [(streams.peek(stream), stream) for stream in streams.existing()]
            if self._group.rank:
                self._forking = True
                self._fork()
                self._forking = False

    def for_rank(self, seed: Any) -> Any:
        """What a seed that the script gives should be on this rank, at this point."""
        if self._forking:
            return seed
        if self._state.training and not self._shared_depth:
            keep = seed is None or self._group.rank == 0 or isinstance(seed, _GENERATORS)
            return seed if keep else derive(seed, self._group.rank)
        if seed is None and not self.in_child:  # Forked siblings would all count alike.
            self._drawn += 1
            return derive([self._entropy, self._drawn], 0)
        return seed

    def for_workers(self, envs: Any, seed: Any) -> Any:
        """The same for a vector environment's `reset`. Its workers may have started before training did."""
        if seed is None and not self._state.training and id(envs) not in self._seeded_vector_envs:
            seed = self.for_rank(None)
        elif seed is not None:
            each = range(seed, seed + envs.num_envs) if isinstance(seed, int) else seed
            seed = [None if one is None else self.for_rank(one) for one in each]
        self._seeded_vector_envs.add(id(envs))
        return seed

    def note_generator(self, made: object, seed: Any) -> None:
        """Remember a generator that is made during training, so that `shared` can reach it."""
        if (
            self._state.training
            and isinstance(made, np.random.Generator)
            and not isinstance(seed, _GENERATORS)
        ):
            self._named.append((call_site(short=True) if seed is None else repr(seed), made.bit_generator))
            if len(self._named) > self._prune_at:
                self._alive()

    def fresh(self, owner: object) -> int | None:
        """A seed for something whose generators are out of reach, as in worker processes.

        It is given once per owner, and only where those generators should differ from rank 0's.
        """
        if (
            not (self._state.training and self._group.rank)
            or self._shared_depth
            or self.in_child
            or owner in self._apart
        ):
            return None
        self._apart[owner] = True
        return random.getrandbits(31)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Inside, every rank draws from rank 0's streams. Afterwards each goes on with its own."""
        own_globals = Globals.read()
        named = self._alive()
        own = [(stream, streams.state(stream)) for group in named.values() for stream in group]
        states = {name: list(map(streams.state, group)) for name, group in named.items()}
        leaders, self._drawn = self._share_streams((states, self._drawn))
        for name, group in named.items():
            for stream, state in zip(group, leaders.get(name, []), strict=False):
                streams.set_state(stream, state)
        self._shared_depth += 1
        try:
            yield
        finally:
            self._shared_depth -= 1
            if self._state.training and self._group.rank and not self._shared_depth:
                own_globals.write()
                for stream, state in own:
                    streams.set_state(stream, state)
            if self._start_pending:
                self.start_training()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around work that rank 0 does alone, after which the ranks must still draw alike."""
        yield
        if not self._state.training or self._shared_depth:
            self._drawn = self._share_streams(self._drawn)

    def _share_streams(self, extra: Any) -> Any:
        own = (Globals.read(), extra) if self._group.rank == 0 else None
        leaders, extra = self._group.broadcast("share the random streams", own, everyone=True)
        if self._group.rank:
            leaders.write()
        return extra

    def _fork(self) -> None:
        rank = self._group.rank
        for _, stream in self._named:
            streams.fork(stream, rank)
        streams.fork_torch(rank)
        kinds = [kind for base in self.vector_env_types for kind in streams.with_subclasses(base)]
        for envs in streams.instances(kinds) if kinds else []:
            if not envs.closed and hasattr(envs, "get_attr"):  # Their generators live in the workers.
                generators = list(envs.get_attr("np_random"))
                for generator in generators:
                    streams.fork(generator.bit_generator, rank)
                envs.set_attr("np_random", generators)

    def _alive(self) -> dict[Any, list[Stream]]:
        # Generators take no weak references. Two references are the pair's and the call's own.
        self._named = [pair for pair in self._named if sys.getrefcount(pair[1]) > 2]
        self._prune_at = max(1024, 2 * len(self._named))
        named = defaultdict(list)
        for name, stream in self._named:
            named[name].append(stream)
        return named
