"""What the encoder and the decoder agree on. The tags are part of the checkpoint's format.

A value's code is the value itself if that is plain, and otherwise a tuple that starts with a tag. An object that can
change has a record in a table, so that two references to it stay one object.
"""

import datetime
import decimal
import fractions
import io
import logging
import pathlib
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

TUPLE, FROZEN, NAMED_TUPLE, SCALAR, VALUE, GLOBAL, MEMBER = "tfnsvgm"
NEW, KNOWN = "@&"
"""A place in the table of records; one in the table of paths to objects that are older than the loop."""
ARRAY, OBJECTS, VIEW, TENSOR, TENSOR_VIEW, STREAM, OBJECT, PICKLE = "AOVTWSJP"
STACK = "K"
"""A record of many arrays. Each has a place of its own after it, whose record is the stack's place."""
ROWS, SCALARS, PLACES = "rxp"
"""In place of a long list of codes: tuples by their columns, NumPy's numbers, and places in the table."""
INLINE = 2048
"""Arrays of so many bytes go to blocks."""


def _iso(value: Any) -> list[str]:
    return [value.isoformat()]


def _text(value: Any) -> list[str]:
    return [str(value)]


def _bounds(value: Any) -> list[Any]:
    return [value.start, value.stop, value.step]


VALUES: dict[str, tuple[Any, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "dtype": (np.dtype, lambda value: [dtype_to_descr(value)], descr_to_dtype),
    "torch dtype": (torch.dtype, _text, lambda name: vars(torch)[name.removeprefix("torch.")]),
    "device": (torch.device, lambda value: [value.type], lambda kind: device(kind)),
    "Size": (torch.Size, list, lambda *sizes: torch.Size(sizes)),
    "range": (range, _bounds, range),
    "slice": (slice, _bounds, slice),
    "path": (pathlib.Path, _text, pathlib.Path),
    "datetime": (datetime.datetime, _iso, datetime.datetime.fromisoformat),
    "date": (datetime.date, _iso, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.total_seconds()],
        lambda s: datetime.timedelta(0, s),
    ),
    "decimal": (decimal.Decimal, _text, decimal.Decimal),
    "fraction": (fractions.Fraction, _text, fractions.Fraction),
    "complex": (complex, lambda value: [value.real, value.imag], complex),
    "logger": (logging.Logger, lambda value: [value.name], logging.getLogger),
}
"""By name: the class, its instances' parts, and what makes one from those."""

FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
STREAMS: dict[str, Callable[[Any], Any]] = {
    "Random": lambda state: random.Random(0),
    "torch": lambda kind: torch._C.Generator(device(kind)),
    "bits": lambda name: _bits(name),
    "Generator": lambda name: np.random._generator.Generator(_bits(name)),
    "RandomState": lambda name: np.random.mtrand.RandomState(_bits(name)),
}


def device(kind: str) -> torch.device:
    """This rank's of that type, or the CPU where it has none."""
    has_gpu = kind == "cuda" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def _bits(name: str) -> Any:
    return {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[name](0)


class _OnlyData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, where only data belongs")


def dumps(data: Any) -> bytes:
    """For plain values, in Python's own containers."""
    return pickle.dumps(data, 5)


def loads(data: bytes) -> Any:
    """It imports nothing, and calls nothing."""
    return _OnlyData(io.BytesIO(data)).load()
