"""Many arrays of one form, such as the frames in a deque, as blocks. All of this goes at the speed of compiled code.

The arrays' content says where a block ends. So the blocks stay the same when the oldest go and new ones come.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from hvdrl.resume import blocks, kinds

MANY = 256
_DEPTH = 4  # From a transition, through its attributes and a list of frames, to an array.
_MOST = 4096  # Arrays in a block, on average.
_form = attrgetter("dtype", "shape", "flags.c_contiguous")


def arrays_within(items: Sequence[Any]) -> list[np.ndarray]:
    """Those among the items, and those that the items hold."""
    found: list[np.ndarray] = []
    for _ in range(_DEPTH):
        found += _of_class(items, lambda kind: kind is np.ndarray)
        items = gc.get_referents(*by_id(_of_class(items, _is_record)).values())
    return found


def by_id(things: Sequence[Any]) -> dict[int, Any]:
    """Each of them once."""
    return dict(zip(map(id, things), things, strict=True))


def alike(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """The large groups that can be stacked."""
    forms = list(map(_form, arrays))
    for form, count in Counter(forms).items():
        if count >= MANY and form[0].kind in "biufc" and form[1] and all(form[1]) and form[2]:
            yield list(arrays if count == len(arrays) else compress(arrays, map(form.__eq__, forms)))


def store(arrays: list[np.ndarray], wanted: blocks.Wanted) -> list[tuple[bytes, int]]:
    """Returns each block's name, and how many arrays it has."""
    digests = np.fromiter(map(xxh3_128_digest, arrays), "V16", len(arrays))  # type: ignore[arg-type]
    usual = min(max(blocks.BLOCK // arrays[0].nbytes, 1), _MOST)
    marks = digests.view("<u8")[::2]
    # Equal arrays in a row, such as blank frames, must not end a block each.
    ends = np.flatnonzero((marks[1:] != marks[:-1]) & ((marks[1:] ^ marks[:-1] >> 1) % usual == 0)) + 1
    found = []
    for first, last in pairwise([0, *ends.tolist(), len(arrays)]):
        for start in range(first, last, 8 * usual):
            rows = slice(start, min(start + 8 * usual, last))
            wanted.add_parts(name := xxh3_128_digest(digests[rows].tobytes(), 1), arrays[rows])
            found.append((name, rows.stop - start))
    return found


def load(
    dtype: np.dtype[Any], shape: Sequence[int], rows: Iterable[tuple[bytes, int]], stored: blocks.Stored
) -> Iterator[np.ndarray]:
    """The arrays that `store` was given, each with its own memory."""
    for name, count in rows:
        stored.read(name, blocks.flat(block := np.empty((count, *shape), dtype)))
        yield from map(np.ndarray.copy, block)


def _of_class(items: Sequence[Any], fits: Callable[[type], bool]) -> list[Any]:
    fitting = set(filter(fits, set(map(type, items))))
    return list(compress(items, map(fitting.__contains__, map(type, items)))) if fitting else []


def _is_record(kind: type) -> bool:
    return kinds.kind_of(kind) is kinds.Kind.TUPLE or kinds.is_data_class(kind)
