"""Reads, sets and forks random streams."""

import gc
import random
import zlib
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

Stream = np.random.BitGenerator | random.Random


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


def derive(seed: Any, rank: int, bits: int = 32) -> int:
    """A seed for one rank. Not `seed + rank`, which vector environments use for their copies."""
    if isinstance(seed, np.random.SeedSequence):
        words = seed.generate_state(4).tolist()
    elif isinstance(seed, (str, bytes, bytearray, float)):
        words = [zlib.crc32(repr(seed).encode())]
    else:
        words = [int(word) % 2**128 for word in np.asarray(seed, dtype=object).reshape(-1)]
    return int(np.random.SeedSequence([*words, rank]).generate_state(1, np.uint64)[0]) >> (64 - bits)


def existing() -> list[Stream]:
    """Every NumPy and Python generator in the process, however it was made, the global ones too."""
    found = instances([random.Random, *with_subclasses(np.random.BitGenerator)])
    # `gc.freeze()` hides what exists by then.
    found += _global_streams()
    return list({id(stream): stream for stream in found}.values())


def instances(kinds: Iterable[type]) -> list[Any]:
    """Of exactly these types. A process holds millions of objects, so no Python runs for each."""
    things = gc.get_objects()
    return list(compress(things, map(set(map(id, kinds)).__contains__, map(id, map(type, things)))))


def with_subclasses(kind: type) -> list[type]:
    """The class and all that derive from it, however deep."""
    children: list[type] = kind.__subclasses__()
    return [kind, *(found for child in children for found in with_subclasses(child))]


def state(stream: Stream) -> Any:
    """The stream's state, for `set_state`."""
    return stream.getstate() if isinstance(stream, random.Random) else stream.state


def set_state(stream: Stream, value: Any) -> None:
    """Put the stream back to what `state` gave."""
    if isinstance(stream, random.Random):
        stream.setstate(value)
    else:
        stream.state = value


def peek(stream: Stream) -> int:
    """The stream's next bits, which identify it. It does not advance."""
    before = state(stream)
    bits = stream.getrandbits(64) if isinstance(stream, random.Random) else stream.random_raw(2).tolist()
    set_state(stream, before)
    return derive(bits, 0, 63)


def fork(stream: Stream, rank: int) -> None:
    """Move a stream to a state that follows from its own and the rank, so order does not matter."""
    set_state(stream, state(type(stream)(derive(peek(stream), rank, 63))))


def fork_torch(rank: int) -> None:
    """Fork torch's streams, on the CPU and on this rank's GPU."""
    generators = [torch.default_generator]
    if torch.cuda.is_available():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    for generator in generators:
        fork_generator(generator, rank)


def fork_generator(generator: torch.Generator, rank: int) -> None:
    """Do what `fork` does, for a generator of torch's."""
    generator.manual_seed(derive(generator.get_state().numpy().tobytes(), rank))


def fork_globals(rank: int) -> None:
    """Fork the global streams of Python, NumPy and torch."""
    for stream in _global_streams():
        fork(stream, rank)
    fork_torch(rank)


def _global_streams() -> list[Stream]:
    return [vars(random)["_inst"], np.random.mtrand._rand._bit_generator]
