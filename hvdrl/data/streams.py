"""Reads, sets and forks random streams."""

import _random
import gc
import random
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random._generator import Generator
from numpy.random.mtrand import RandomState
from torch._C import Generator as TorchGenerator

from hvdrl.base.objects import with_subclasses

Stream = np.random.BitGenerator | RandomState | random.Random | TorchGenerator


class Globals(NamedTuple):
    """The state of the three libraries' global streams."""

    python: Any
    numpy: Any
    torch_cpu: bytes
    torch_gpu: bytes | None

    @classmethod
    def read(cls) -> "Globals":
        gpu = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_available() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes(), gpu)

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "Globals":
        return cls(python=stored[0], numpy=stored[1], torch_cpu=stored[2], torch_gpu=stored[3])

    def as_stored(self) -> tuple[Any, ...]:
        """In a checkpoint. This order is part of the format."""
        return self.python, self.numpy, self.torch_cpu, self.torch_gpu

    def write(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch_cpu), dtype=torch.uint8))
        if self.torch_gpu is not None:
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(self.torch_gpu), dtype=torch.uint8))


class _Given(threading.local):
    active = False


given = _Given()
"""While it is active, a seed means the same on every rank and in every trial of a sweep."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, the global streams start from this seed, and other seeds are taken as given. Afterwards they go on."""
    before, outer, given.active = Globals.read(), given.active, True
    python, numpy, *generators = global_streams()
    assert isinstance(python, random.Random) and isinstance(numpy, RandomState)
    _random.Random.seed(python, seed)
    vars(python)["gauss_next"] = None
    numpy.seed(seed % 2**32)
    for generator in generators:
        TorchGenerator.manual_seed(generator, seed)  # type: ignore[arg-type]
    try:
        yield
    finally:
        given.active = outer
        before.write()


def derive(seed: Any, rank: int, bits: int = 32) -> int:
    """A seed for one rank. Not `seed + rank`, which vector environments use for their copies."""
    if isinstance(seed, np.random.SeedSequence):
        words = seed.generate_state(4).tolist()
    elif isinstance(seed, (str, bytes, bytearray, float)):
        words = [zlib.crc32(repr(seed).encode())]
    else:
        words = [int(word) % 2**128 for word in np.asarray(seed, dtype=object).reshape(-1)]
    return int(np.random.SeedSequence([*words, rank]).generate_state(1, np.uint64)[0]) >> (64 - bits)


def of(generator: Any) -> Stream:
    """What holds a generator's state."""
    return getattr(generator, "bit_generator", generator)


def existing() -> list[Stream]:
    """Every generator that the garbage collector knows, which is all but plain `torch.Generator`s."""
    bases = (np.random.BitGenerator, RandomState, TorchGenerator)
    kinds = {id(random.Random), *(id(kind) for base in bases for kind in with_subclasses(base))}
    things = gc.get_objects()  # There may be millions, so no Python runs for each.
    found = list(compress(things, map(kinds.__contains__, map(id, map(type, things)))))
    found += global_streams()  # `gc.freeze()` hides what exists by then.
    inner = {id(stream._bit_generator) for stream in found if isinstance(stream, RandomState)}
    return [stream for stream in found if id(stream) not in inner]


def among(things: Iterable[Any]) -> list[Stream]:
    """The streams of those that are generators."""
    kinds = (Generator, RandomState, TorchGenerator)
    return [of(thing) for thing in things if issubclass(type(thing), kinds) or type(thing) is random.Random]


def global_streams(gpu: bool = True) -> list[Stream]:
    """Python's, NumPy's, torch's, and that of this rank's GPU. A worker process must not ask for the last."""
    found = [vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator]
    if gpu and torch.cuda.is_available():
        index = torch.cuda.current_device()  # It starts CUDA, which makes the generators.
        found.append(torch.cuda.default_generators[index])
    return found


def state(stream: Stream) -> Any:
    """The stream's state, for `set_state`."""
    if isinstance(stream, TorchGenerator):
        return stream.get_state().numpy().tobytes()
    if isinstance(stream, RandomState):
        return stream.get_state(legacy=False)
    return stream.getstate() if isinstance(stream, random.Random) else stream.state


def set_state(stream: Stream, value: Any) -> None:
    """Put the stream back to what `state` gave."""
    if isinstance(stream, TorchGenerator):
        stream.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
    elif isinstance(stream, RandomState):
        stream.set_state(value)
    elif isinstance(stream, random.Random):
        stream.setstate(value)
    else:
        stream.state = value


def name_of(value: Any) -> int:
    """A number for a state, which is the same in every process."""
    if isinstance(value, dict):
        return zlib.crc32(repr([name_of(part) for part in value.values()]).encode())
    if isinstance(value, (bytes, np.ndarray)):
        return zlib.crc32(bytes(value))
    return zlib.crc32(repr(value).encode())


def fork(stream: Stream, rank: int) -> None:
    """Move a stream to a state that follows from its own and the rank, so order does not matter."""
    if isinstance(stream, TorchGenerator):
        TorchGenerator.manual_seed(stream, derive(state(stream), rank))
    elif isinstance(stream, RandomState):
        fork(stream._bit_generator, rank)
        set_state(stream, state(stream) | {"has_gauss": 0})
    elif isinstance(stream, random.Random):
        _random.Random.seed(stream, derive(derive(_random.Random.getrandbits(stream, 64), 0, 63), rank, 63))
        vars(stream)["gauss_next"] = None
    else:
        stream.state = type(stream)(derive(derive(stream.random_raw(2).tolist(), 0, 63), rank, 63)).state


def fork_globals(rank: int) -> None:
    """Fork the global streams of Python, NumPy and torch."""
    for stream in global_streams():
        fork(stream, rank)
