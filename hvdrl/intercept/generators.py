"""Stand-ins for the generator classes of NumPy and torch, which are compiled and so cannot be patched.

Each is a subclass under the name of its base. Its instances are saved as the base's, and act as those after the job.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random._generator import Generator
from numpy.random.mtrand import RandomState
from torch._C import Generator as TorchGenerator

from hvdrl.base.frames import in_script
from hvdrl.base.patches import Patches
from hvdrl.data import streams
from hvdrl.intercept.seeds import Seeding, caller

NOT_DRAWS = frozenset({"seed", "spawn", "get_state", "set_state", "getstate", "setstate"})


class _Job:
    seeding: Seeding | None = None


class _StandsIn(type(TorchGenerator)):  # type: ignore[misc]
    """A stand-in takes its base's instances and subclasses for its own."""

    def __instancecheck__(cls, thing: object) -> bool:
        return cls.__subclasscheck__(type(thing))

    def __subclasscheck__(cls, kind: type) -> bool:
        return (cls.__base__ if cls in STAND_INS.values() else cls) in kind.__mro__


def _seed(stream: Any, apply: Callable[[Any], Any], seed: Any) -> Any:
    seeding = _Job.seeding
    return seeding(apply, seed, lambda _: [stream], stream) if seeding else apply(seed)


def _adopt(stream: streams.Stream) -> None:
    if (seeding := _Job.seeding) and not (seeding.busy or streams.given.active):
        seeding.refresh()
        seeding.seeds.adopt(stream)


def _refreshing(kind: Any) -> Any:
    """Have each draw look first whether the training is over."""

    def refreshed(draw: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(draw)
        def method(*args: Any, **kwargs: Any) -> Any:
            if seeding := _Job.seeding:
                seeding.refresh()
            return draw(*args, **kwargs)

        return method

    for name, found in vars(kind.__base__).items():
        if callable(found) and not name.startswith("_") and name not in NOT_DRAWS:
            setattr(kind, name, refreshed(found))
    return kind


@_refreshing
class _Generator(Generator, metaclass=_StandsIn):
    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        super().__init__(bit_generator)
        _adopt(bit_generator)


@_refreshing
class _RandomState(RandomState, metaclass=_StandsIn):
    def __init__(self, seed: Any = None) -> None:
        super().__init__(seed)
        if isinstance(seed, np.random.BitGenerator):
            _adopt(self)
        else:
            self.seed(seed)

    def seed(self, seed: Any = None) -> None:
        _seed(self, super().seed, seed)


class _TorchGenerator(TorchGenerator, metaclass=_StandsIn):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _adopt(self)

    def manual_seed(self, seed: int) -> Any:
        return _seed(self, super().manual_seed, seed)

    def seed(self) -> int:
        base: Any = super()
        _seed(self, lambda seed: base.seed() if seed is None else base.manual_seed(seed), None)
        return self.initial_seed()


STAND_INS: dict[type, type] = {
    Generator: _Generator,
    RandomState: _RandomState,
    TorchGenerator: _TorchGenerator,
}
for _real, _stand_in in STAND_INS.items():
    _stand_in.__name__ = _stand_in.__qualname__ = _real.__name__
    _stand_in.__module__ = torch.__name__ if _real is TorchGenerator else np.random.__name__


def install(patches: Patches, seeding: Seeding) -> None:
    """Let the stand-ins reach the job, and have `default_rng` give the script one."""

    def default_rng(original: Callable[..., Generator], seed: Any = None) -> Generator:
        made = seeding(original, seed, lambda made: [made.bit_generator])
        if made is seed or not in_script(caller()):
            return made
        return _Generator(made.bit_generator)

    patches.replace(_Job, "seeding", seeding)
    patches.wrap_everywhere(np.random, "default_rng", default_rng)
