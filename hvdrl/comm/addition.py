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
    """Booleans are counted. Gives None on every rank unless all hold numbers, or all hold like tensors."""
    addend, notes = None, (_OTHER, 0, 0)
    if type(value) in (bool, int) and abs(value) < 2**63:
        notes = _INTEGER, int(value), 0
    elif type(value) is float:
        notes = _FLOAT, _INT64.unpack(_FLOAT64.pack(value))[0], 0
    elif (tensor := _as_tensor(value)) is not None:
        form = type(value).__name__, tuple(tensor.shape), tensor.dtype, tensor.device.type
        notes, addend = (_ARRAY, digest(repr(form)), tensor.numel()), _widened(tensor)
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
    total = addend if tensor.dtype == torch.bool else addend.to(tensor.dtype)
    return total if isinstance(value, torch.Tensor) else total.numpy()[()]


def _as_tensor(value: Any) -> torch.Tensor | None:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype in _NUMPY_TYPES:
        value = torch.from_numpy(np.array(value, order="C"))
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.detach() if plain and value.numel() and not cuda.is_capturing(value.device) else None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in a type that every transport can add."""
    whole = not (tensor.is_floating_point() or tensor.is_complex())
    dtype = torch.int64 if whole else torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
