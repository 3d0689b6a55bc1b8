"""Adds one number or one tensor over the ranks, in a single exchange and without pickling it."""

import struct
from typing import Any

import numpy as np
import torch

from hvdrl.comm.lockstep import Lockstep, digest
from hvdrl.host import cuda

_OTHER, _INTEGER, _FLOAT, _ARRAY = range(4)
_INT64, _FLOAT64 = struct.Struct("q"), struct.Struct("d")
_NUMPY_TYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "f2", "f4", "f8", "c8", "c16"]))


def add(lockstep: Lockstep, what: str, value: Any) -> Any:
    """The total is `widened`. Gives None on every rank unless all hold numbers, or all hold like tensors."""
    addend, notes = None, (_OTHER, 0, 0)
    if type(value) in (bool, int) and abs(value) < 2**63:
        notes = _INTEGER, int(value), 0
    elif type(value) is float:
        notes = _FLOAT, _INT64.unpack(_FLOAT64.pack(value))[0], 0
    elif (tensor := _as_tensor(value)) is not None:
        form = type(value).__name__, tuple(tensor.shape), tensor.dtype, tensor.device.type
        notes, addend = (_ARRAY, digest(repr(form)), tensor.numel()), widened(tensor)
    wire = torch.view_as_real(addend) if addend is not None and addend.is_complex() else addend
    rows = lockstep.exchange_notes(what, notes, addend=None if wire is None else wire.view(-1))
    if all(kind in (_INTEGER, _FLOAT) for kind, _, _ in rows):  # They travelled in the header.
        first, *rest = (
            bits if kind == _INTEGER else _FLOAT64.unpack(_INT64.pack(bits))[0] for kind, bits, _ in rows
        )
        for number in rest:  # Not `sum`, which rounds differently from one Python to the next.
            first += number
        return first
    if addend is None or tensor is None or rows.count(rows[0]) < len(rows):
        return None
    return addend if isinstance(value, torch.Tensor) else addend.numpy()[()]


def _as_tensor(value: Any) -> torch.Tensor | None:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype in _NUMPY_TYPES:
        value = torch.from_numpy(np.array(value, order="C"))
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.detach() if plain and value.numel() and not cuda.is_capturing(value.device) else None


def widened(value: Any) -> Any:
    """A copy in a type that every transport can add, and in which a sum of small numbers has room."""
    if isinstance(value, torch.Tensor):
        whole = not (value.is_floating_point() or value.is_complex())
        dtype = torch.int64 if whole else torch.promote_types(value.dtype, torch.float32)
        return value.to(
            dtype,
            copy=True,
            memory_format=torch.contiguous_format if value.layout == torch.strided else torch.preserve_format,
        )
    if (
        isinstance(value, (np.ndarray, np.generic))
        and value.dtype.kind in "biuf"
        and value.dtype != np.uint64
    ):
        return value.astype(
            np.promote_types(value.dtype, np.float32) if value.dtype.kind == "f" else np.int64
        )
    return value


def narrowed(result: Any, like: Any) -> Any:
    """In the type that it was `widened` from, if it fits. Booleans stay counted, and means of integers fractions."""
    if isinstance(result, torch.Tensor) and isinstance(like, torch.Tensor):
        if like.dtype in (result.dtype, torch.bool) or like.is_floating_point() != result.is_floating_point():
            return result
        narrow = result.to(like.dtype)
        if like.dtype == torch.bfloat16:  # It has the range of float32, so no GPU need be waited for.
            return narrow
        fits = (
            torch.equal(narrow.isinf(), result.isinf())
            if like.is_floating_point()
            else torch.equal(narrow, result)
        )
        return narrow if fits else result
    if isinstance(result, (np.ndarray, np.generic)) and isinstance(like, (np.ndarray, np.generic)):
        if like.dtype.kind not in {"i": "iu", "f": "f"}.get(result.dtype.kind, ""):
            return result
        with np.errstate(over="ignore"):
            array = result.astype(like.dtype)
        return (
            array
            if np.all(np.isinf(array) == np.isinf(result) if like.dtype.kind == "f" else array == result)
            else result
        )
    return result
