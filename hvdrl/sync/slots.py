"""The places outside any optimizer that hold a float, an array or a tensor, and how to read and write them."""

import argparse
import enum
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from hvdrl.base import frames
from hvdrl.base.fingerprint import checksum, is_freed
from hvdrl.base.objects import attributes, is_environment, is_users, reference
from hvdrl.sync import local, normalisers

_MOST = 512  # Of the slots that no module has registered, nearest to the loop first.
_PLAIN_SIZE, _REGISTERED_SIZE = 1 << 16, 1 << 24  # Elements.
_VALUES = (float, np.floating, np.ndarray, Tensor)
_SETTINGS = (int, str, bool, tuple, type(None), np.generic, torch.dtype, torch.device)
_RECORDS = (SimpleNamespace, argparse.Namespace)


class Kind(enum.Enum):
    """What holds a slot."""

    REGISTERED = enum.auto()
    """A module, as a buffer or a parameter."""
    STATISTIC = enum.auto()
    """An object that holds nothing but numbers."""
    ATTRIBUTE = enum.auto()
    VARIABLE = enum.auto()
    """A variable or a dictionary. An array or a tensor there is followed itself, and not by its place."""
    COEFFICIENT = enum.auto()
    """A loss's graph."""


@dataclass
class Slot:
    """It keeps its holder alive only if that takes no weak reference."""

    kind: Kind
    identity: tuple[int, object]
    get: Callable[[], Any]
    """Gives None once the holder is gone."""
    put: Callable[[Any], None] | None = None
    holder: Callable[[], Any] = lambda: None
    is_own: bool = False
    """Whether it is part of an environment, or of something that was passed to `hvdrl.local()`."""
    excess: Tensor | None = None
    """What rounding has added to its whole numbers."""

    def form(self) -> tuple[object, ...] | None:
        """Its shape, and where it is. None if it holds no value that could be merged."""
        value = self.get()
        if not _is_value(value):
            return None
        return tuple(np.shape(value)), value.device.type if isinstance(value, Tensor) else "cpu"

    def checksum(self) -> int:
        value = self.get()
        if not isinstance(value, Tensor):
            return zlib.crc32(np.asarray(value).tobytes())
        # A checksum fixes the size of a tensor's memory, which torch's compiler frees by resizing it.
        return checksum(value if self.kind is Kind.REGISTERED else value.detach().clone())

    def is_declared(self, declared: set[int]) -> bool:
        """Whether the script keeps it to each rank. `declared` is `local.ids()`."""
        value = self.get()
        number = value.item() if self.kind is Kind.COEFFICIENT else value
        is_setting = isinstance(number, float) and local.is_setting(str(self.identity[1]), float(number))
        return self.is_own or is_setting or id(value) in declared or self.identity[0] in declared

    def write(self, new: Tensor) -> None:
        """In place where it can, and unseen by autograd, whose graphs may still hold the tensor."""
        value = self.get()
        if isinstance(value, Tensor):
            with torch.inference_mode(value.is_inference()):
                value.data.copy_(new)
        elif isinstance(value, np.ndarray):
            value[...] = new.numpy()
        elif self.put:
            self.put(type(value)(new.numpy()))


def size(value: Any) -> int:
    """How many numbers it holds."""
    return value.numel() if isinstance(value, Tensor) else int(np.size(value))


def as_tensor(value: Any) -> Tensor:
    """It shares the memory of a tensor only."""
    return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float64))


def registered(modules: Iterable[tuple[str, Module]], trained: set[int]) -> Iterator[tuple[str, Slot]]:
    """The buffers of these modules, and their parameters that are not `trained`, by path."""
    for path, module in modules:
        merged = normalisers.fields(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if id(tensor) not in trained and name not in merged and _is_value(tensor, _REGISTERED_SIZE):
                yield f"{path}.{name}", _attribute(Kind.REGISTERED, module, name)


def plain(things: Mapping[str, Any]) -> Iterator[tuple[str, Slot]]:
    """Those of the script's running code, and of its own objects among what a visit has found."""
    found = chain(_variables(), _in_objects(things))
    return islice(((path, slot) for path, slot in found if _is_value(slot.get(), _PLAIN_SIZE)), _MOST)


def _variables() -> Iterator[tuple[str, Slot]]:
    seen: set[int] = set()
    for frame in frames.script_frames():
        code = frame.f_code
        if id(frame.f_globals) not in seen:
            seen.add(id(frame.f_globals))
            yield from _items("", frame.f_globals)
        for name, value in list(frame.f_locals.items()) if frame.f_locals is not frame.f_globals else ():
            if issubclass(type(value), _VALUES):
                get, put = partial(_read_variable, code, name), partial(_write_variable, code, name)
                yield f"{name} in {code.co_name}()", _variable((id(code), name), get, put)


def _in_objects(things: Mapping[str, Any]) -> Iterator[tuple[str, Slot]]:
    apart = tuple(
        path + step
        for path, thing in things.items()
        if is_environment(type(thing)) or local.holds(thing)
        for step in ".["
    )
    for path, thing in things.items():
        for name, slot in _held_by(path, thing):
            slot.is_own = f"{path}.".startswith(apart)
            yield name, slot


def _held_by(path: str, thing: Any) -> Iterator[tuple[str, Slot]]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield from _items(path, thing)
    elif issubclass(kind, Module):
        for prefix, module in thing.named_modules(prefix=path):
            yield from _attributes(prefix, module) if is_users(type(module)) else ()
    elif kind in _RECORDS or is_users(kind):
        yield from _attributes(path, thing)


def _attributes(path: str, thing: object) -> Iterator[tuple[str, Slot]]:
    held, merged = attributes(thing), normalisers.fields(thing)
    is_statistic = all(issubclass(type(value), (*_VALUES, *_SETTINGS)) for _, value in held)
    for name, value in held:
        if issubclass(type(value), _VALUES) and name not in merged:
            yield (
                f"{path}.{name}",
                _attribute(Kind.STATISTIC if is_statistic else Kind.ATTRIBUTE, thing, name),
            )


def _attribute(kind: Kind, thing: object, name: str) -> Slot:
    holder = reference(thing)
    return Slot(
        kind,
        (id(thing), name),
        lambda: getattr(holder(), name, None),
        lambda value: object.__setattr__(holder(), name, value),
        holder,
    )


def _items(path: str, scope: dict[Any, Any]) -> Iterator[tuple[str, Slot]]:
    for key, value in list(dict.items(scope)):
        if isinstance(key, str) and issubclass(type(value), _VALUES):
            get, put = partial(dict.get, scope, key), partial(dict.__setitem__, scope, key)
            yield f"{path}[{key!r}]" if path else key, _variable((id(scope), key), get, put)


def _variable(identity: tuple[int, str], get: Callable[[], Any], put: Callable[[Any], None]) -> Slot:
    if _is_value(value := get()) and size(value) > 1:
        return Slot(Kind.VARIABLE, (id(value), None), weakref.ref(value))
    return Slot(Kind.VARIABLE, identity, get, put)


def _read_variable(code: CodeType, name: str) -> Any:
    frame = frames.running(code)
    return frame.f_locals.get(name) if frame else None


def _write_variable(code: CodeType, name: str, value: Any) -> None:
    if frame := frames.running(code):
        frames.assign(frame, name, value)


def _is_value(value: Any, most: int = sys.maxsize) -> bool:
    kind = type(value)  # Not isinstance, which would wake lazy proxies.
    if kind in (Tensor, torch.nn.Parameter):
        is_real = not (value.is_complex() or value.is_quantized or value.dtype == torch.bool)
        is_dense = value.layout == torch.strided and not value.is_nested and not is_freed(value)
        return is_real and is_dense and 0 < value.numel() <= most
    if kind is np.ndarray:
        return value.dtype.kind in "fiu" and value.flags.writeable and 0 < value.size <= most
    return issubclass(kind, (float, np.floating))
