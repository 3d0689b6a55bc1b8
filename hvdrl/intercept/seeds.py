"""The functions that seed Python, NumPy, torch and Gymnasium, or that make a generator."""

import random
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random._generator import Generator
from numpy.random.mtrand import RandomState

from hvdrl.base.frames import package_of
from hvdrl.base.patches import Patches
from hvdrl.data import streams
from hvdrl.data.seeds import Seeds
from hvdrl.data.streams import Stream
from hvdrl.report.provenance import Provenance

T = TypeVar("T")

_GENERATORS = (Generator, np.random.BitGenerator, RandomState)


class Seeding(threading.local):
    """Passes seeds through `Seeds`, each once: one function that seeds often calls another."""

    def __init__(self, seeds: Seeds, refresh: Callable[[], None], restart: Callable[[], None]) -> None:
        """`refresh` is called before any seed, and `restart` before that of a global stream."""
        self.seeds, self.refresh, self.restart = seeds, refresh, restart
        self.busy = False

    def __call__(
        self,
        apply: Callable[[Any], T],
        seed: Any,
        seeded: Callable[[T], Sequence[Stream]],
        owner: object = None,
    ) -> T:
        if self.busy or streams.given.active or isinstance(seed, _GENERATORS):
            return apply(seed)
        self.refresh()
        self.busy = True
        try:
            return self.seeds.seed(apply, seed, seeded, owner)
        finally:
            self.busy = False


def caller() -> FrameType:
    """The innermost frame that is not hvdrl's."""
    frame = sys._getframe(1)
    while package_of(frame) == "hvdrl" and frame.f_back:
        frame = frame.f_back
    return frame


def install(patches: Patches, seeding: Seeding) -> None:
    """Pass each seed through `seeding`."""

    def seed_global(
        keyword: str, part: slice, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        seed = args[0] if args else kwargs.pop(keyword, None)
        if not (seeding.busy or streams.given.active):
            seeding.restart()
        seeded = streams.global_streams(not seeding.seeds.in_child)[part]
        return seeding(
            lambda seed: original(seed, *args[1:], **kwargs), seed, lambda _: seeded, next(iter(seeded), None)
        )

    def seed_torch_by_chance(original: Callable[[], int]) -> int:
        def apply(seed: int | None) -> int:
            return original() if seed is None else torch.manual_seed(seed).initial_seed()

        return seeding(apply, None, lambda _: streams.global_streams(not seeding.seeds.in_child)[2:])

    def seed_python(
        original: Callable[..., None], stream: random.Random, a: Any = None, *rest: Any, **k: Any
    ) -> None:
        if stream is vars(random)["_inst"] or (a is None and _is_pythons(caller())):
            return original(stream, a, *rest, **k)
        seeding(lambda seed: original(stream, seed, *rest, **k), a, lambda _: [stream], stream)

    def reset_async(original: Callable[..., Any], envs: Any, seed: Any = None, *a: Any, **k: Any) -> Any:
        seeding.refresh()
        return original(envs, seeding.seeds.for_workers(envs, seed), *a, **k)

    def np_random(original: Callable[..., Any], seed: Any = None) -> Any:
        frame = caller()  # That of an environment's or a space's method.
        owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        return seeding(original, seed, lambda made: [streams.of(made[0])], owner)

    def patch_vector_env(module: ModuleType) -> None:
        patches.wrap(module.AsyncVectorEnv, "reset_async", reset_async)

    for module, name, keyword, part in [
        (random, "seed", "a", slice(0, 1)),
        (np.random, "seed", "seed", slice(1, 2)),
        (torch.random, "manual_seed", "seed", slice(2, 4)),
        (
            torch,
            "manual_seed",
            "seed",
            slice(2, 4),
        ),  # torch's compiler puts a wrapper of its own on this one.
        (torch.cuda.random, "manual_seed", "seed", slice(3, 4)),
        (torch.cuda.random, "manual_seed_all", "seed", slice(3, 4)),
    ]:
        patches.wrap_everywhere(module, name, partial(seed_global, keyword, part))
    patches.wrap(torch, "seed", seed_torch_by_chance)
    patches.wrap(random.Random, "seed", seed_python)
    for library in ("gymnasium", "gym"):
        patches.when_imported(
            f"{library}.utils.seeding", lambda m: patches.wrap_everywhere(m, "np_random", np_random)
        )
        patches.when_imported(f"{library}.vector.async_vector_env", patch_vector_env)


def _is_pythons(frame: FrameType) -> bool:
    """Whether Python itself makes this generator. `tempfile` names its files from one."""
    if package_of(frame) == "random" and frame.f_back:
        frame = frame.f_back
    return package_of(frame) in sys.stdlib_module_names


def record(patches: Patches, provenance: Provenance) -> None:
    """Note each seeding, and the seeds that cannot be read back from their libraries."""

    def seed(name: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not streams.given.active:
            provenance.note_seed(name, next(iter([*args, *kwargs.values()]), None))

    for name, module in [("python", random), ("numpy", np.random)]:
        patches.wrap_everywhere(module, "seed", partial(seed, name))
    # `torch.manual_seed` calls this one, on which torch's compiler puts no wrapper.
    patches.wrap_everywhere(torch.cuda.random, "manual_seed_all", partial(seed, "torch"))
