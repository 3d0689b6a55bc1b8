"""Large arrays as blocks that are named by their content, so that a checkpoint writes only the new ones.

A pack is a file of blocks, followed by each one's name and length, and by their number.
"""

import os
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

BLOCK = 1 << 20
SUFFIX = ".pack"
_NAME = 16
_ROW, _COUNT = struct.Struct(f"<{_NAME}sI"), struct.Struct("<Q")
_WORTH_A_LINK = 4 << 20


class _Memory:
    """A tensor's bytes, for NumPy. `Tensor.numpy` would forbid resizing the tensor ever after."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        shape, address = (tensor.numel() * tensor.element_size(),), (tensor.data_ptr(), False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": shape, "data": address}


def is_flat(thing: Any) -> bool:
    """Whether `flat` gives the thing's own memory."""
    if isinstance(thing, np.ndarray):
        return thing.flags.c_contiguous
    return thing.is_cpu and thing.is_contiguous()


def flat(thing: Any) -> np.ndarray:
    """The bytes of an array or a tensor."""
    if isinstance(thing, np.ndarray):
        return np.asarray(thing).ravel().view(np.uint8)
    if not is_flat(thing):
        thing = thing.detach().cpu().contiguous()
    return np.asarray(_Memory(thing)) if thing.numel() else np.zeros(0, np.uint8)


def names(data: np.ndarray) -> list[bytes]:
    """Of the blocks that these bytes are cut into."""
    if len(data) <= BLOCK:
        return [xxh3_128_digest(data)]  # type: ignore[arg-type]
    return list(map(xxh3_128_digest, _cut(data)))  # type: ignore[arg-type]


def _cut(data: np.ndarray) -> Iterator[np.ndarray]:
    return (data[start : start + BLOCK] for start in range(0, max(len(data), 1), BLOCK))


def _table(path: Path) -> Iterator[tuple[bytes, int]]:
    with path.open("rb") as file:
        file.seek(-_COUNT.size, os.SEEK_END)
        size = _COUNT.unpack(file.read())[0] * _ROW.size
        file.seek(-_COUNT.size - size, os.SEEK_END)
        return _ROW.iter_unpack(file.read(size))


class Wanted:
    """The blocks of a checkpoint that is being made. They are views, so nothing may change before they are written."""

    def __init__(self, stored: Collection[bytes] = ()) -> None:
        self.new: dict[bytes, Sequence[np.ndarray]] = {}
        """Each block, in parts of one size."""
        self.old: set[bytes] = set()
        self.of_tensors: set[bytes] = set()
        """The other ranks are likely to have these too."""
        self._stored = stored

    def add(self, data: np.ndarray, found: list[bytes], is_tensor: bool) -> None:
        for name, block in zip(found, _cut(data) if len(found) > 1 else [data], strict=True):
            self.add_parts(name, [block])
        if is_tensor:
            self.of_tensors.update(found)

    def add_parts(self, name: bytes, parts: Sequence[np.ndarray]) -> None:
        if name in self._stored:
            self.old.add(name)
        else:
            self.new[name] = parts


class Packs:
    """The packs of one rank that its next checkpoint can use again."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.places: dict[bytes, tuple[str, int]] = {}
        """Each block's pack, and its length."""
        self._sizes: Counter[str] = Counter()
        for path in paths:
            self._note(path.name, _table(path))
        self._keep(self.places)

    def advance(self, wanted: Wanted, name: str) -> tuple[set[str], Iterator[Any]]:
        """Returns the packs that the checkpoint needs again, and the content of its new one, which has that name."""
        again = {self.places[block][0] for block in wanted.old}
        rows = [(block, len(parts) * parts[0].nbytes) for block, parts in wanted.new.items()]
        self._note(name, rows)
        self._keep([*wanted.old, *wanted.new])
        table = b"".join(_ROW.pack(*row) for row in rows) + _COUNT.pack(len(rows))
        content = (b"".join(own) if len(own) > 1 else flat(own[0]) for own in wanted.new.values())  # type: ignore[arg-type]
        return again, chain(content, [table])

    def _note(self, pack: str, rows: Iterable[tuple[bytes, int]]) -> None:
        for block, length in rows:
            self.places[block] = pack, length
            self._sizes[pack] += length

    def _keep(self, blocks: Iterable[bytes]) -> None:
        """What is left in a small or mostly outdated pack is written anew, so that the pack can go."""
        places, used = {block: self.places[block] for block in blocks}, Counter[str]()
        for pack, length in places.values():
            used[pack] += length
        worth = {pack for pack, size in used.items() if size >= max(_WORTH_A_LINK, self._sizes[pack] // 3)}
        self.places = {block: place for block, place in places.items() if place[0] in worth}
        self._sizes = Counter({pack: self._sizes[pack] for pack in worth})


class Stored:
    """The blocks of a checkpoint that is being loaded."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._places: dict[bytes, tuple[Path, int]] = {}
        for path in paths:
            offset = 0
            for block, length in _table(path):
                self._places[block] = path, offset
                offset += length

    def fill(self, data: np.ndarray, wanted: list[bytes]) -> None:
        """A block that is right already is not written, so a buffer's empty part takes no memory."""
        for name, block, found in zip(wanted, _cut(data), names(data), strict=True):
            if name != found:
                self.read(name, block)

    def read(self, name: bytes, block: np.ndarray) -> None:
        path, offset = self._places[name]
        with path.open("rb") as file:
            file.seek(offset)
            file.readinto(block)  # type: ignore[arg-type]
