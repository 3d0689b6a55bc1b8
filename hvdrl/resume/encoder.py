"""Turns objects into plain data. `codes.py` has the tags."""

import enum
import functools
import operator
import pickle
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr

from hvdrl.base.frames import is_installed
from hvdrl.base.objects import attributes
from hvdrl.data import streams
from hvdrl.resume import blocks, codes, kinds, stacks
from hvdrl.resume.kinds import Kind

_AS_THEY_ARE = kinds.PLAIN - {complex}
_TRIED = 2000  # Of a long container's items, where nothing is to be saved yet.


class Unsavable(Exception):
    """It has the object that a checkpoint cannot hold."""

    def __init__(self, thing: Any) -> None:
        super().__init__(type(thing).__name__)
        self.thing = thing


class Encoder:
    """Its `records` belong to all the codes that it has given."""

    def __init__(
        self,
        wanted: blocks.Wanted | None,
        known: Callable[[Any], Any] = lambda thing: None,
        dry: bool = False,
    ) -> None:
        """Without `wanted`, all arrays are inline. `known` gives the code of an object that is not to be copied.

        A `dry` one only finds out what cannot be saved, and reads no array.
        """
        self.records: list[Any] = []
        self.dry = dry
        self._wanted, self._known = wanted, known
        self._seen: dict[int, int] = {}  # Each record's place, by its object's `id`.
        self._alive: list[Any] = []

    def attempt(self, value: Any) -> Any:
        """The value's code. If that raises `Unsavable`, no record is left of it."""
        count = len(self.records)
        try:
            return self.code(value)
        except (Unsavable, RecursionError) as error:
            while len(self.records) > count:
                self.records.pop()
                self._seen.popitem()
            raise (error if isinstance(error, Unsavable) else Unsavable(value)) from None

    def code(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is tuple:
            return (codes.TUPLE, *[item if type(item) in _AS_THEY_ARE else self.code(item) for item in value])
        if id(value) in self._seen:
            return codes.NEW, self._seen[id(value)]
        is_array = kind is np.ndarray  # A script may have millions.
        if not is_array and (name := _value_name(kind)):
            return codes.VALUE, name, self.all(codes.VALUES[name][1](value))
        if code := self._known(value) or (not is_array and self._unchanging(value)):
            return code
        place = self._add(None, [value])
        self.records[place] = self._array(value) if is_array else self._record(value)
        return codes.NEW, place

    def all(self, items: Iterable[Any]) -> Any:
        """A list of their codes, or a tuple that stands for one."""
        items = list(items)
        if self.dry and len(items) > _TRIED:
            items = items[: _TRIED // 2] + items[-_TRIED // 2 :]
        if (found := set(map(type, items))) <= _AS_THEY_ARE:
            return items
        if len(items) >= stacks.MANY and self._wanted is not None:
            if len(found) == 1 and (code := self._uniform(items, found.pop())):
                return code
            self._stack(stacks.arrays_within(items), self._wanted)
            if None not in (places := list(map(self._seen.get, map(id, items)))):
                return codes.PLACES, np.array(places, "<u4").tobytes()
        return list(map(self.code, items))

    def content(self, thing: Any, names: list[bytes] | None = None) -> bytes | list[bytes]:
        """Of an array or a tensor: its bytes, or its blocks' names."""
        if self.dry:
            return b""
        data = blocks.flat(thing)
        if self._wanted is None or len(data) < codes.INLINE:
            return data.tobytes()
        self._wanted.add(data, names := names or blocks.names(data), not isinstance(thing, np.ndarray))
        return names

    def _add(self, record: Any, things: list[Any]) -> int:
        """Give each that record. Returns the first's place."""
        first = len(self.records)
        self._seen.update(zip(map(id, things), range(first, first + len(things)), strict=True))
        self.records += [record] * len(things)
        self._alive += things
        return first

    def _uniform(self, items: list[Any], kind: type) -> Any:
        if issubclass(kind, np.generic) and items[0].dtype.kind in "biufc":
            return codes.SCALARS, _descr(items[0].dtype), np.array(items).tobytes()
        is_row = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
        if is_row and len(items[0]) and len(set(map(len, items))) == 1:
            columns = [self.all(map(operator.itemgetter(place), items)) for place in range(len(items[0]))]
            return codes.ROWS, self.code(kind), columns
        return None

    def _stack(self, arrays: list[np.ndarray], wanted: blocks.Wanted) -> None:
        """Give records to as many of them as can be stored together."""
        unseen = stacks.by_id(arrays)
        for key in unseen.keys() & self._seen.keys():
            del unseen[key]
        arrays = list(filterfalse(self._known, unseen.values()))
        if views := stacks.by_id([own for own in arrays if own.base is not None and self._is_view(own)]):
            bases: Any = [view.base for view in views.values()]
            self._stack([own for own in arrays if id(own) not in views] + bases, wanted)
            return
        for group in stacks.alike(arrays):
            record = codes.STACK, _descr(group[0].dtype), group[0].shape, stacks.store(group, wanted)
            self._add(self._add(record, [group]), group)

    def _unchanging(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return codes.SCALAR, _descr(value.dtype), value.tobytes()
        if isinstance(value, enum.Enum):
            return codes.MEMBER, self.code(kind), self.code(value.value)
        if kind is frozenset:
            return codes.FROZEN, self.all(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return codes.NAMED_TUPLE, self.code(kind), self.all(value)
        if isinstance(value, type) or (
            kind is types.FunctionType and not is_installed(value.__code__.co_filename)
        ):
            if _imported(value.__module__, value.__qualname__) is not value:
                raise Unsavable(value)
            return codes.GLOBAL, value.__module__, value.__qualname__
        return None

    def _record(self, value: Any) -> Any:
        kind = type(value)
        match kinds.kind_of(kind):
            case Kind.ARRAY if kind in (np.ndarray, np.memmap):
                return self._array(value)
            case Kind.TENSOR if is_dense(value):
                return self._tensor(value)
            case Kind.STREAM if kind.__module__.partition(".")[0] in ("numpy", "torch", "random"):
                return codes.STREAM, *_stream_kind(value), self.code(streams.state(streams.of(value)))
            case Kind.OBJECT if kinds.is_data_class(kind):
                return self._object(value, kinds.container_of(kind))
            case Kind.HANDLE | Kind.GENERATOR:
                raise Unsavable(value)
        try:
            return codes.PICKLE, kinds.name_of(kind), pickle.dumps(value, 5)
        except Exception:  # A `__reduce__` may raise anything.
            raise Unsavable(value) from None

    def _object(self, value: Any, base: type) -> Any:
        held = {} if type(value) in (dict, list, deque, set) else dict(attributes(value))
        items: Any = None
        if issubclass(base, dict):
            items = self.all(base.keys(value)), self.all(base.values(value))
        elif issubclass(base, Collection):
            items = self.all(base.__iter__(value))
        extra = value.maxlen if base is deque else value.default_factory if base is defaultdict else None
        return (
            codes.OBJECT,
            self.code(type(value)),
            self.code(extra),
            list(held),
            self.all(held.values()),
            items,
        )

    def _array(self, array: np.ndarray) -> Any:
        if self._is_view(array):
            base: Any = array.base
            offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            return codes.VIEW, self.code(base), _descr(array.dtype), array.shape, array.strides, offset
        if array.dtype == object:
            return codes.OBJECTS, array.shape, self.all(array.flat)
        if array.dtype.hasobject:
            raise Unsavable(array)
        return codes.ARRAY, _descr(array.dtype), array.shape, self.content(array)

    def _is_view(self, array: Any) -> bool:
        """A small one of an array that nothing else has led to is a copy, as a row of a batch is."""
        base = array.base
        if type(base) is not np.ndarray or not (base.flags.c_contiguous and array.size):
            return False
        if array.dtype.hasobject or base.dtype.hasobject:
            return False
        return array.nbytes >= codes.INLINE or id(base) in self._seen or self._known(base) is not None

    def _tensor(self, tensor: torch.Tensor) -> Any:
        base = tensor._base
        if (
            base is not None
            and not base.requires_grad
            and base.is_contiguous()
            and base.dtype == tensor.dtype
        ):
            offset = int(tensor.storage_offset()) - int(base.storage_offset())
            return codes.TENSOR_VIEW, self.code(base), tuple(tensor.shape), tensor.stride(), offset
        trained = tensor.requires_grad and tensor.is_leaf
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return (
            codes.TENSOR,
            *describe(tensor),
            self.content(tensor),
            tensor.device.type,
            trained,
            is_parameter,
        )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has plain memory of its own."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not odd and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def describe(thing: Any) -> tuple[str, tuple[int, ...]]:
    """The type of its numbers, and its shape."""
    return str(thing.dtype), tuple(thing.shape)


@functools.lru_cache(maxsize=256)
def _descr(dtype: np.dtype[Any]) -> Any:
    return dtype_to_descr(dtype)


@kinds.by_class
def _value_name(kind: type) -> str | None:
    return next((name for name, (base, _, _) in codes.VALUES.items() if issubclass(kind, base)), None)


def _imported(module: str, name: str) -> Any:
    return functools.reduce(
        lambda found, part: getattr(found, part, None), name.split("."), sys.modules.get(module)
    )


def _stream_kind(stream: Any) -> tuple[str, str]:
    if isinstance(stream, random.Random):
        return "Random", ""
    if isinstance(stream, torch._C.Generator):
        return "torch", stream.device.type
    if isinstance(stream, np.random.BitGenerator):
        return "bits", type(stream).__name__
    return type(stream).__name__, type(stream._bit_generator).__name__
