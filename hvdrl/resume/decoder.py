"""Turns a checkpoint's data back into objects. Only a trusted checkpoint can have code run."""

import enum
import functools
import importlib
import pickle
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype

from hvdrl.base.frames import is_installed
from hvdrl.data import streams
from hvdrl.errors import CheckpointError
from hvdrl.resume import blocks, codes, kinds, stacks, trust


class Gone(Exception):
    """The script no longer has something that the checkpoint refers to."""


class Source(NamedTuple):
    """What all of a checkpoint's data shares."""

    path: str
    stored: blocks.Stored
    trusted: bool


class Decoder:
    """Makes each record's object once."""

    def __init__(self, records: Sequence[Any], source: Source, known: Callable[[Any], Any]) -> None:
        """`known` gives the object that a `codes.KNOWN` stands for."""
        self.streams: list[Any] = []
        """The random generators that it has made."""
        self._records, self._source, self._known = records, source, known
        self._made: dict[int, Any] = {}

    def attempt(self, code: Any) -> Any:
        """The code's value. If that raises `Gone`, no half-made object is left."""
        count = len(self._made)
        try:
            return self.value(code)
        except Gone:
            while len(self._made) > count:
                self._made.popitem()
            raise

    def value(self, code: Any) -> Any:
        if type(code) is not tuple:
            return code
        match code:
            case codes.NEW, place:
                return self._at(place)
            case codes.TUPLE, *items:
                return tuple(map(self.value, items))
            case codes.KNOWN, path:
                return self._known(path)
            case codes.SCALAR, descr, data:
                dtype = _numbers(descr)
                return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()
            case codes.VALUE, name, parts:
                return codes.VALUES[name][2](*self.all(parts))
            case codes.FROZEN, items:
                return frozenset(self.all(items))
            case codes.NAMED_TUPLE, kind, items:
                return tuple.__new__(self.value(kind), self.all(items))
            case codes.MEMBER, kind, value if isinstance(found := self.value(kind), enum.EnumMeta):
                return found(self.value(value))
            case codes.GLOBAL, module, name:
                return self._global(module, name)
        raise CheckpointError(f"The checkpoint {self._source.path} holds a value of an unknown kind.")

    def all(self, items: Any) -> list[Any]:
        match items if type(items) is tuple else ():
            case codes.ROWS, kind, columns:
                rows = zip(*map(self.all, columns), strict=True)
                return list(map(functools.partial(tuple.__new__, self.value(kind)), rows))
            case codes.SCALARS, descr, data:
                return list(np.frombuffer(data, _numbers(descr)))
            case codes.PLACES, data:
                return list(map(self._at, np.frombuffer(data, "<u4").tolist()))
        return list(map(self.value, items))

    def fill(self, thing: Any, content: bytes | list[bytes]) -> Any:
        """Give an array or a tensor the content that the encoder has stored."""
        is_array = isinstance(thing, np.ndarray)
        if not blocks.is_flat(thing):
            own = (
                np.zeros(thing.shape, thing.dtype)
                if is_array
                else torch.zeros(thing.shape, dtype=thing.dtype)
            )
            with torch.inference_mode(not is_array and thing.is_inference()):
                (thing if is_array else thing.detach())[...] = self.fill(own, content)
        elif isinstance(content, bytes):
            blocks.flat(thing)[:] = np.frombuffer(content, np.uint8)
        else:
            self._source.stored.fill(blocks.flat(thing), content)
        return thing

    def _at(self, place: int) -> Any:
        if place not in self._made:
            self._made[place] = self._make(place)
        return self._made[place]

    def _make(self, place: int) -> Any:
        match self._records[place]:
            case int(stack):
                return self._at(stack)[place - stack - 1]
            case codes.STACK, descr, shape, rows:
                return list(stacks.load(_numbers(descr), shape, rows, self._source.stored))
            case codes.ARRAY, descr, shape, content:
                return self.fill(np.zeros(shape, _numbers(descr)), content)
            case codes.OBJECT, kind, extra, names, values, items:
                return self._object(place, self.value(kind), self.value(extra), names, values, items)
            case codes.TENSOR, dtype, shape, content, device, trained, is_parameter:
                tensor = self.fill(empty_tensor(dtype, shape), content).to(codes.device(device))
                return torch.nn.Parameter(tensor, trained) if is_parameter else tensor.requires_grad_(trained)
            case codes.OBJECTS, shape, items:
                array = self._made[place] = np.empty(shape, object)
                array.reshape(-1)[:] = np.fromiter(self.all(items), object, array.size)
                return array
            case codes.VIEW, code, descr, shape, strides, offset:
                if not (base := self.value(code)).dtype.hasobject:
                    return np.ndarray(shape, _numbers(descr), base, offset, strides)
            case codes.TENSOR_VIEW, code, shape, strides, offset:
                base = self.value(code)
                return base.as_strided(shape, strides, base.storage_offset() + offset)
            case codes.STREAM, kind, detail, state:
                self.streams.append(stream := codes.STREAMS[kind](detail))
                streams.set_state(streams.of(stream), self.value(state))
                return stream
            case codes.PICKLE, name, data:
                self._require_trust(name)
                return pickle.loads(data)
        raise CheckpointError(f"The checkpoint {self._source.path} holds a record of an unknown kind.")

    def _object(
        self, place: int, kind: Any, extra: Any, names: list[str], values: list[Any], items: Any
    ) -> Any:
        if not kinds.is_data_class(kind):
            self._require_trust(kinds.name_of(kind))
        base = kinds.container_of(kind)
        thing = self._made[place] = base.__new__(kind)
        if base is deque:
            deque.__init__(thing, (), extra)
        elif base is defaultdict:
            defaultdict.__init__(thing, extra)
        for name, value in zip(names, self.all(values), strict=True):
            set_attribute(thing, name, value)
        if issubclass(base, dict):
            for key, value in zip(*map(self.all, items), strict=True):
                base.__setitem__(thing, key, value)
        elif items is not None:
            (base.update if base is set else base.extend)(thing, self.all(items))
        return thing

    def _global(self, module: str, name: str) -> Any:
        """Only a part of a package that the script has loaded is imported, and never its program."""
        package, *inner = module.split(".")
        if package in sys.modules and not any(part.startswith("__") for part in inner):
            with suppress(ImportError):
                importlib.import_module(module)
        start: Any = sys.modules.get(module)
        found = functools.reduce(
            lambda at, part: getattr(at, "__dict__", {}).get(part), name.split("."), start
        )
        if found is None:
            raise Gone(f"{module}.{name}")
        if isinstance(found, type):
            is_data = (
                found in codes.FACTORIES.values() or kinds.is_scripts(found) or kinds.is_data_class(found)
            )
            is_safe = is_data or issubclass(found, (enum.Enum, tuple, np.generic))
        else:
            is_safe = type(found) is types.FunctionType and not is_installed(found.__code__.co_filename)
        if not is_safe:
            self._require_trust(f"{module}.{name}")
        return found

    def _require_trust(self, name: str) -> None:
        if not self._source.trusted:
            raise trust.refusal(self._source.path, name)


def empty_tensor(dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """On the CPU, whatever torch's default device is."""
    return torch.empty(tuple(shape), dtype=vars(torch)[dtype.removeprefix("torch.")], device="cpu")


def set_attribute(thing: Any, name: str, value: Any) -> None:
    """Without the class's own `__setattr__`, or a property."""
    slot = next((vars(base)[name] for base in type(thing).__mro__ if name in vars(base)), None)
    if isinstance(slot, types.MemberDescriptorType):
        slot.__set__(thing, value)
    else:
        object.__getattribute__(thing, "__dict__")[name] = value


def _numbers(descr: Any) -> np.dtype[Any]:
    """Bytes must never become pointers."""
    if (dtype := descr_to_dtype(descr)).hasobject:
        raise CheckpointError("A checkpoint holds an array of objects as bytes, so hvdrl has not written it.")
    return dtype
