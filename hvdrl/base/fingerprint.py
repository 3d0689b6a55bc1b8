"""Checksums that are the same in every process, to tell whether ranks hold the same thing."""

import array
import os
import zlib
from collections.abc import Mapping, Sequence, Set
from types import ModuleType
from typing import Any

import numpy as np
import torch

from hvdrl.base.objects import module_of

_SAMPLE_BYTES = 1 << 20
_SAMPLE_ITEMS = 2048
_DEPTH = 6
_TABLES = frozenset({"pandas", "pyarrow", "polars", "h5py"})


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether it has no memory. torch.compile takes that of its outputs when their CUDA graph runs again."""
    if tensor.is_meta:
        return True
    if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        return bool(tensor.numel()) and not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def checksum(tensor: torch.Tensor) -> int:
    """Of every bit of a tensor."""
    if is_freed(tensor):
        return 0
    dense = tensor.detach().to_dense().resolve_conj().cpu()
    return zlib.crc32(dense.reshape(-1).contiguous().view(torch.uint8).numpy().data) if dense.numel() else 0


def fingerprint(thing: Any, depth: int = _DEPTH) -> int:
    """Of the data in any object, without calling its code. Large arrays and lists are sampled evenly."""
    if thing is None or isinstance(thing, (str, bytes, int, float, complex, range, np.generic, os.PathLike)):
        return _of_text(repr(thing))
    if isinstance(thing, torch.Tensor):
        if is_freed(thing):
            return 0
        part = (
            thing[:: _stride(thing.numel() * thing.element_size())]
            if thing.dim() and not thing.is_sparse
            else thing
        )
        return _of_text(f"{thing.shape}{checksum(part)}")
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        rows = thing[:: _stride(thing.nbytes)] if thing.ndim else thing
        return zlib.crc32(rows.tobytes(), _of_text(repr(thing.shape)))
    if isinstance(thing, (bytearray, memoryview, array.array)):
        return fingerprint(np.asarray(thing))
    if (columns := table_columns(thing)) is not None:
        return _of_text(repr([len(thing), *map(fingerprint, columns)]))
    if depth == 0 or isinstance(thing, (type, ModuleType)):
        return 0
    if isinstance(thing, Mapping):
        parts = sorted(fingerprint(item, depth - 1) for item in _sample(list(thing.items())))
    elif isinstance(thing, Set):
        parts = sorted(fingerprint(item, depth - 1) for item in thing)
    elif isinstance(thing, (list, tuple, np.ndarray)) or type(thing).__name__ == "deque":
        parts = [len(thing), *(fingerprint(item, depth - 1) for item in _sample(list(thing)))]
    else:
        parts = [fingerprint(value, depth - 1) for value in _attributes(thing)]
    return _of_text(repr(parts))


def table_columns(thing: Any, most: int = _SAMPLE_BYTES) -> list[np.ndarray] | None:
    """Of a table, or a column, whose library keeps the values where attributes do not lead.

    Where they have to be copied, only about so many bytes' worth of rows are.
    """
    libraries = {module_of(kind).partition(".")[0] for kind in type(thing).__mro__} & _TABLES
    if not libraries or not all(hasattr(type(thing), name) for name in ("__len__", "__array__")):
        return None
    if "pandas" in libraries:
        return [column.to_numpy() for _, column in thing.items()] if thing.ndim == 2 else [np.asarray(thing)]
    size = thing.estimated_size() if "polars" in libraries else thing.nbytes
    parts = getattr(thing, "columns", [thing]) if "pyarrow" in libraries else [thing]
    return (
        [np.asarray(part[:: -(-size // most) or 1]) for part in parts]
        if getattr(thing, "shape", True)
        else None
    )


def _attributes(thing: object) -> list[Any]:
    slots = getattr(type(thing), "__slots__", ())
    values = [getattr(thing, name, None) for name in slots if not name.startswith("__")]
    return [*values, *getattr(thing, "__dict__", {}).values()]


def _sample(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: -(-len(items) // _SAMPLE_ITEMS) or 1]


def _stride(size: int) -> int:
    return -(-size // _SAMPLE_BYTES) or 1


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
