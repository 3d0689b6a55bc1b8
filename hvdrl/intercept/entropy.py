"""The system's randomness, where a script uses it for a name or a seed: `uuid`, `secrets` and `os.urandom`.

Libraries keep the real thing, since they name temporary files and sockets with it.
"""

import os
import random
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdrl.base.frames import in_script, package_of
from hvdrl.base.patches import Patches
from hvdrl.intercept.seeds import Seeding

_GO_BETWEENS = frozenset({"hvdrl", "uuid", "secrets", "random"})
_UUID_EPOCH = 0x01B21DD213814000  # From 1582 to 1970, in the steps of 100 ns that `uuid1` counts.


def install(patches: Patches, seeding: Seeding) -> None:
    """Outside a training, give every rank the same bytes."""
    seeds = seeding.seeds

    def together() -> bool:
        seeding.refresh()
        return not (seeds.apart or seeds.in_child or seeding.busy)

    def urandom(original: Callable[[int], bytes], size: int) -> bytes:
        return seeds.shared_bytes(size) if _script_asks() and together() else original(size)

    def uuid1(original: Callable[..., uuid.UUID], *args: Any, **kwargs: Any) -> uuid.UUID:
        """Its time is about that at which the job opened."""
        if not (_script_asks() and together()):
            return original(*args, **kwargs)
        time = _UUID_EPOCH + seeds.opened_ns // 100 + int.from_bytes(seeds.shared_bytes(2), "big")
        fields = (time & 0xFFFFFFFF) << 32 | (time >> 32 & 0xFFFF) << 16 | time >> 48
        return uuid.UUID(bytes=fields.to_bytes(8, "big") + seeds.shared_bytes(8), version=1)

    def numpy_bits(original: Callable[[int], int], bits: int) -> int:
        """Every NumPy generator that gets no seed asks for these."""
        return int.from_bytes(seeds.shared_bytes(bits // 8), "little") if together() else original(bits)

    patches.wrap(os, "urandom", urandom)
    patches.wrap(random, "_urandom", urandom)
    patches.wrap_everywhere(uuid, "uuid1", uuid1)
    patches.wrap(np.random.bit_generator, "randbits", numpy_bits)


def _script_asks() -> bool:
    frame = sys._getframe(1)
    while package_of(frame) in _GO_BETWEENS and frame.f_back:
        frame = frame.f_back
    return in_script(frame)
