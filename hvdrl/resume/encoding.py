"""Turns state into bytes that torch loads with `weights_only=True`, and so without running any code."""

import io
from collections import Counter, deque
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), bool, int, float, str, torch.device, torch.dtype)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}


def dumps(value: Any) -> bytes:
    """Raises `TypeError`, with the value's place, for what a checkpoint cannot hold."""
    buffer = io.BytesIO()
    torch.save(_encode(value, ""), buffer)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """The value that `dumps` was given, with its tensors on the CPU."""
    return _decode(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


def _encode(value: Any, path: str) -> Any:
    """Plain values and tensors stay. Anything else becomes a tuple that starts with its kind."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        is_view = not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes
        return value.detach().to("cpu", copy=is_view)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.names is None:
        if value.dtype.hasobject:
            return "objects", list(value.shape), _encode(value.ravel().tolist(), path)
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return (
            name,
            list(value.shape),
            value.dtype.str,
            _raw(np.require(np.asarray(value), requirements=("C", "W"))),
        )
    if kind is bytes:
        return "bytes", _raw(np.frombuffer(bytearray(value), np.uint8))
    if isinstance(value, dict):
        items = [[_encode(key, path), _encode(item, f"{path}[{key!r}]")] for key, item in value.items()]
        return "Counter" if kind is Counter else "dict", items
    if kind is deque:
        return "deque", _encode(list(value), path), value.maxlen
    if kind in _SEQUENCES.values():
        return kind.__name__, [_encode(item, f"{path}[{index}]") for index, item in enumerate(value)]
    raise TypeError(
        f"A checkpoint cannot hold the {kind.__name__} at {path}. It holds numbers, text, arrays, tensors and "
        "plain containers of them. Give its owner state_dict() and load_state_dict() methods that use those."
    )


def _raw(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def _decode(value: Any) -> Any:
    match value if isinstance(value, tuple) else None:
        case None:
            return value
        case "array" | "scalar" as kind, shape, dtype, raw:
            array = np.frombuffer(raw.numpy(), dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case "objects", shape, items:
            return np.fromiter(_decode(items), object).reshape(shape)
        case "bytes", raw:
            return raw.numpy().tobytes()
        case "dict" | "Counter" as kind, items:
            found = {_decode(key): _decode(item) for key, item in items}
            return found if kind == "dict" else Counter(found)
        case "deque", items, limit:
            return deque(_decode(items), limit)
    return _SEQUENCES[value[0]](list(map(_decode, value[1])))
