"""One field of many episodes, from which rows are gathered by episode and position."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

Empty = Callable[[tuple[int, ...]], np.ndarray]
"""Allocates an array of a shape."""

_WIDE_ROW_BYTES = 1024


class Column:
    """Episodes cut from one array are read in place. Narrow rows are otherwise copied into one array.

    Wide rows, such as images, are never copied: reading them one at a time costs little beside moving them.
    Nor are `editable` arrays, whose copy would go stale.
    """

    def __init__(self, arrays: Sequence[np.ndarray], editable: bool = False) -> None:
        self.shape = arrays[0].shape[1:]
        self._arrays = arrays
        self._joined: np.ndarray | None = None
        if shared := _common_base(arrays):
            self._joined, self._offsets = shared
        elif not editable and arrays[0][:1].nbytes < _WIDE_ROW_BYTES:
            self._joined = np.concatenate(arrays)
            self._offsets = np.cumsum([0, *map(len, arrays[:-1])])

    def take(
        self,
        episodes: np.ndarray,
        rows: np.ndarray,
        dtype: DTypeLike = np.float32,
        empty: Empty | None = None,
    ) -> np.ndarray:
        """A new array: one from `empty`, or else of that dtype."""
        if self._joined is not None:
            found = self._joined.take(self._offsets[episodes] + rows, axis=0)
        else:
            pairs = zip(episodes.tolist(), rows.tolist(), strict=True)
            found = np.array([self._arrays[episode][row] for episode, row in pairs])
        if empty is None:
            return found.astype(dtype, copy=False)
        taken = empty(found.shape)
        taken[...] = found
        return taken


def _common_base(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """The array of which all are runs of whole rows, and the row at which each starts."""
    base, row_bytes = arrays[0].base, arrays[0][:1].nbytes
    if not isinstance(base, np.ndarray) or not base.flags.c_contiguous or base.dtype != arrays[0].dtype:
        return None
    if (
        not row_bytes
        or base.nbytes % row_bytes
        or not all(a.base is base and a.flags.c_contiguous for a in arrays)
    ):
        return None
    offsets, rests = np.divmod([array.ctypes.data - base.ctypes.data for array in arrays], row_bytes)
    return None if rests.any() else (np.asarray(base).reshape(-1, *arrays[0].shape[1:]), offsets)
