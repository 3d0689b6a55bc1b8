"""One rule: until training starts every rank draws the same numbers, and from then on its own."""

import random
import secrets
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.comm.group import Group
from hvdrl.data import streams
from hvdrl.data.streams import Globals, Stream, derive
from hvdrl.frames import call_site
from hvdrl.plugins.patches import Patches

_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)


class Seeds:
    def __init__(self, group: Group, patches: Patches) -> None:
        self.training = False
        self.in_child = False
        self._group = group
        self._patches = patches
        self._shared_depth = 0
        self._start_pending = False
        self._inside_seeding = False
        self._named: list[tuple[Any, Stream]] = []  # Generators, under names that ranks have in common.
        self._prune_at = 1024
        self._vector_envs: list[type] = []
        self._apart = WeakIdKeyDictionary()
        self._entropy = self._share_streams(secrets.randbits(64))
        self._drawn = 0
        for module, name, keyword in [(random, "seed", "a"), (np.random, "seed", "seed")]:
            patches.wrap_everywhere(module, name, partial(self._seed, keyword))
        for module in (torch.random, torch):  # torch's compiler puts a wrapper of its own on the second.
            patches.wrap_everywhere(module, "manual_seed", partial(self._seed, "seed"))
        for name in ("manual_seed", "manual_seed_all"):
            patches.wrap_everywhere(torch.cuda.random, name, partial(self._seed, "seed"))
        patches.wrap_everywhere(np.random, "default_rng", partial(self._seed, "seed"))
        patches.wrap(random.Random, "__init__", self._new_python_generator)
        for library in ("gymnasium", "gym"):
            patches.when_imported(f"{library}.utils.seeding", self._patch_seeding)
            patches.when_imported(f"{library}.vector.async_vector_env", self._patch_vector_env)

    def start_training(self) -> None:
        if self._shared_depth:
            self._start_pending = True
        elif not self.training:
            self.training = True
            self._named = [(streams.peek(stream), stream) for stream in streams.existing()]
            if self._group.rank:
                self._fork()

    def for_rank(self, seed: Any) -> Any:
        """What a seed that the script gives should be on this rank, at this point."""
        if self.training and not self._shared_depth:
            keep = seed is None or self._group.rank == 0 or isinstance(seed, _GENERATORS)
            return seed if keep else derive(seed, self._group.rank)
        if seed is None and not self.in_child:  # Forked siblings would all count alike.
            self._drawn += 1
            return derive([self._entropy, self._drawn], 0)
        return seed

    def fresh(self, owner: object) -> int | None:
        """A seed for something whose generators are out of reach, as in worker processes.

        It is given once per owner, and only where those generators should differ from rank 0's.
        """
        if (
            not (self.training and self._group.rank)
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
            if self.training and self._group.rank and not self._shared_depth:
                own_globals.write()
                for stream, state in own:
                    streams.set_state(stream, state)
            if self._start_pending:
                self.start_training()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around work that rank 0 does alone, after which the ranks must still draw alike."""
        yield
        if not self.training or self._shared_depth:
            self._drawn = self._share_streams(self._drawn)

    def _share_streams(self, extra: Any) -> Any:
        own = (Globals.read(), extra) if self._group.rank == 0 else None
        leaders, extra = self._group.broadcast("share the random streams", own, everyone=True)
        if self._group.rank:
            leaders.write()
        return extra

    def _fork(self) -> None:
        rank = self._group.rank
        with self._patches.paused():
            for _, stream in self._named:
                streams.fork(stream, rank)
            streams.fork_torch(rank)
            kinds = [kind for base in self._vector_envs for kind in streams.with_subclasses(base)]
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

    def _seed(self, keyword: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside_seeding:  # Such as torch.manual_seed calling torch.cuda.manual_seed_all.
            return original(*args, **kwargs)
        seed = args[0] if args else kwargs.pop(keyword, None)
        self._inside_seeding = True
        try:
            result = original(self.for_rank(seed), *args[1:], **kwargs)
        finally:
            self._inside_seeding = False
        made = result[0] if isinstance(result, tuple) else result
        if self.training and isinstance(made, np.random.Generator) and not isinstance(seed, _GENERATORS):
            self._named.append((call_site(short=True) if seed is None else repr(seed), made.bit_generator))
            if len(self._named) > self._prune_at:
                self._alive()
        return result

    def _new_python_generator(
        self, original: Callable[..., None], generator: random.Random, x: Any = None
    ) -> None:
        # An unseeded one is left alone: `tempfile` names its files from one.
        original(generator, x if x is None else self.for_rank(x))

    def _patch_seeding(self, seeding: ModuleType) -> None:
        self._patches.wrap_everywhere(seeding, "np_random", partial(self._seed, "seed"))

    def _patch_vector_env(self, module: ModuleType) -> None:
        """Its workers may have started before training did, so their seeds are derived here."""

        def reset_async(
            original: Callable[..., Any], envs: Any, seed: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            if seed is None and not self.training and id(envs) not in seeded:
                seed = self.for_rank(None)
            elif seed is not None:
                each = range(seed, seed + envs.num_envs) if isinstance(seed, int) else seed
                seed = [None if one is None else self.for_rank(one) for one in each]
            seeded.add(id(envs))
            return original(envs, seed, *args, **kwargs)

        seeded: set[int] = set()
        self._vector_envs.append(module.AsyncVectorEnv)
        self._patches.wrap(module.AsyncVectorEnv, "reset_async", reset_async)
