"""Finds data that ranks share in part. That is the mark of a random split which each rank drew by itself."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from hvdrl.base.fingerprint import is_freed, table_columns
from hvdrl.base.frames import call_site
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError

_MOST_ROWS, _MOST_ITEMS, _COLUMNS = 2_000_000, 50_000, 32
_MOST_BYTES = 1 << 28
_SKETCH = 4096
_LOOKS = 8  # In each training. An online one makes a new dataset for every rollout.
_WEIGHTS = np.random.SeedSequence(0).generate_state(_COLUMNS, np.uint64) | np.uint64(1)
_ADVICE = (
    "That is the mark of a random split which each rank drew by itself, so that one trains on what another holds "
    "out. Split before the training starts, or inside `with hvdrl.same_random():`. If it is meant, pass the "
    "data to hvdrl.local()."
)


class _Sketch(NamedTuple):
    """The smallest checksums of some rows, which stand for all of them."""

    smallest: frozenset[int]
    bound: int
    """All checksums up to this one are among them."""
    first: tuple[int, ...]


class Overlaps:
    """Compares datasets that are known to differ between ranks."""

    def __init__(self, group: Group, state: JobState, is_local: Callable[[Any], bool]) -> None:
        self._group = group
        self._state = state
        self._is_local = is_local
        self._looks = 0

    def restart(self) -> None:
        self._looks = 0

    def compare(self, name: str, rows: Any, *owners: Any) -> None:
        """A collective. `rows` is a dataset, an array or a list. Any of its `owners` may have been declared local."""
        self._looks += 1
        # Ranks that collect experience may have begun with the same.
        skip = self._looks > _LOOKS or self._state.collects or any(map(self._is_local, (rows, *owners)))
        ranks = self._group.gather("look for rows that ranks share", None if skip else _sketch(rows))
        (leader, first), *others = ranks.items()
        for rank, other in others:
            if first is None or other is None or first.first == other.first:
                continue  # A buffer that was filled alike, and has gained each rank's own experience.
            ours, theirs = _comparable(first, other)
            if ours != theirs and len(ours & theirs) >= max(2, len(ours) / 20):
                raise SyncError(
                    f"{call_site()}: the ranks' copies of {name} overlap without being equal: rank {rank} has "
                    f"{len(ours & theirs) / len(ours):.0%} of rank {leader}'s rows. {_ADVICE}"
                )

    def compare_variables(self, variables: Mapping[str, Any]) -> None:
        """A collective. Look for two variables that divide the same rows, in another way on each rank."""
        own = {
            name: (len(value), _glimpse(value))
            for name, value in variables.items()
            if _has_rows(value) and 1 < len(value) <= _MOST_ITEMS and not self._is_local(value)
        }
        first, *others = self._group.gather("compare the script's data", own).values()
        differing = [
            name
            for name, (length, glimpse) in first.items()
            if all(name in found and found[name][0] == length for found in others)
            and any(found[name][1] != glimpse for found in others)
        ]
        if len(differing) < 2:
            return
        sketches = {name: _sketch(variables[name]) for name in differing}
        (leader, ours), *rest = self._group.gather("look for rows that ranks share", sketches).items()
        for rank, theirs in rest:
            for trained, held in permutations(sorted(differing, key=lambda name: -first[name][0]), 2):
                four = [ours[trained], ours[held], theirs[trained], theirs[held]]
                if all(four) and _divide_differently(*_comparable(*four)):  # type: ignore[arg-type]
                    raise SyncError(
                        f"{call_site()}: `{trained}` on rank {rank} overlaps `{held}` on rank {leader}. {_ADVICE}"
                    )


def _divide_differently(a: set[int], b: set[int], other_a: set[int], other_b: set[int]) -> bool:
    return bool(other_a & b) and not a & b and a | b == other_a | other_b and len(a | b) >= 5


def _comparable(*sketches: _Sketch) -> list[set[int]]:
    bound = min(sketch.bound for sketch in sketches)
    return [{value for value in sketch.smallest if value <= bound} for sketch in sketches]


def _sketch(thing: Any) -> _Sketch | None:
    """None for rows that repeat, such as the states of a small world, which any two ranks share."""
    rows = _checksums(thing)
    if rows is None or len(distinct := np.unique(rows)) < max(1, 0.9 * len(rows)):
        return None
    bound = int(distinct[_SKETCH - 1]) if len(distinct) > _SKETCH else 2**64
    return _Sketch(frozenset(distinct[:_SKETCH].tolist()), bound, tuple(rows[:8].tolist()))


def _has_rows(thing: Any) -> bool:
    if issubclass(type(thing), (np.ndarray, torch.Tensor)):
        return (
            bool(thing.ndim)
            and not getattr(thing, "requires_grad", False)
            and not getattr(thing, "is_meta", False)
        )
    return type(thing) in (list, tuple) or issubclass(type(thing), (Subset, TensorDataset))


def _checksums(thing: Any) -> np.ndarray | None:
    """One for each row."""
    if isinstance(thing, Subset):
        indices, whole = np.asarray(thing.indices, dtype=np.int64), _checksums(thing.dataset)
        distinct = whole is not None and len(np.unique(whole)) == len(whole)
        return whole[indices] if whole is not None and distinct else _checksums(indices)
    if isinstance(thing, TensorDataset):
        return _joined(thing.tensors)
    if isinstance(thing, (np.ndarray, torch.Tensor)) and (numbers := _numbers(thing)) is not None:
        bits = numbers.view(np.uint64)
        mixed = ((bits ^ bits >> np.uint64(32)) * _WEIGHTS[: bits.shape[1]]).sum(1)
        return mixed ^ mixed >> np.uint64(29)
    if isinstance(thing, (list, tuple, range, np.ndarray)):
        return (
            _checksums(np.array([*map(_glimpse, thing)], dtype=np.int64))
            if 0 < len(thing) <= _MOST_ITEMS
            else None
        )
    if (columns := table_columns(thing, _MOST_BYTES)) is not None:
        return _joined([column for column in columns if len(column) == len(thing)])
    if isinstance(thing, Dataset) or (
        hasattr(type(thing), "__getitem__") and hasattr(type(thing), "__len__")
    ):
        values = getattr(thing, "__dict__", {}).values()
        sized = (value for value in values if _has_rows(value) or table_columns(value) is not None)
        return _joined([value for value in sized if len(value) == len(thing)])
    return None


def _joined(columns: Iterable[Any]) -> np.ndarray | None:
    parts = [part for part in map(_checksums, columns) if part is not None][:_COLUMNS]
    return (np.stack(parts, 1) * _WEIGHTS[: len(parts)]).sum(1) if parts else None


def _numbers(array: np.ndarray | torch.Tensor) -> np.ndarray | None:
    """A few of each row's, as float64."""
    if isinstance(array, torch.Tensor) and is_freed(array):
        return None
    dense = array.layout == torch.strided if isinstance(array, torch.Tensor) else array.dtype.kind in "biuf"
    if not dense or not array.ndim or 0 in array.shape or len(array) > _MOST_ROWS:
        return None
    flat = array.reshape(len(array), -1)
    some = flat[:, :: -(-flat.shape[1] // _COLUMNS)]
    return np.ascontiguousarray(
        some.detach().real.double().cpu() if isinstance(some, torch.Tensor) else some, np.float64
    )


def _glimpse(thing: Any, depth: int = 3) -> int:
    """A checksum of a little of anything, which takes as long for an episode of any length."""
    kind = type(thing)
    if issubclass(kind, Subset):
        return _glimpse(thing.indices)
    if issubclass(kind, (np.ndarray, torch.Tensor)) and thing.ndim and 0 not in thing.shape:
        parts = [thing.shape[0], _numbers(thing[:: -(-len(thing) // 4)])]
        return zlib.crc32(repr([parts[0], parts[1] is None or parts[1].tobytes()]).encode())
    if issubclass(kind, (np.ndarray, torch.Tensor, np.generic)):
        return zlib.crc32(repr(thing.tolist()).encode())
    if issubclass(kind, (str, bytes, int, float)):
        return zlib.crc32(repr(thing).encode())
    if not issubclass(kind, (list, tuple, range)):
        thing = list((thing if kind is dict else getattr(thing, "__dict__", {})).values())
    return zlib.crc32(
        repr(
            [_glimpse(part, depth - 1) for part in thing[:: -(-len(thing) // 4) or 1]] if depth else 0
        ).encode()
    )
