"""The settings that make a job what it is, wherever the script has got them from."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hvdrl.sync.copies import parameters

_OF_THE_DEVICE = ("params", "param_names", "foreach", "fused", "capturable")


def of_optimizer(name: str, optimizer: Optimizer) -> dict[str, Any]:
    """Before the loop has changed any."""
    groups = optimizer.param_groups
    found = {
        f"{name}{f' group {number}' * (len(groups) > 1)}": {
            k: v for k, v in group.items() if k not in _OF_THE_DEVICE
        }
        for number, group in enumerate(groups)
    }
    kind = next(base for base in type(optimizer).__mro__ if not base.__module__.startswith("hvdrl."))
    return flattened(found) | {name: f"{kind.__name__} of {len(parameters(optimizer))} tensors"}


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers stay. Text becomes its checksum, since it may be secret, and anything else is left out."""
    return dict(_pairs("", settings))


def differences(saved: Mapping[str, Any], here: Mapping[str, Any], growth: float) -> Iterator[str]:
    """Among those that both have. A script may scale a number by the `growth` in its ranks."""
    factors = {growth**power for power in (0, 0.5, 1, -1)}
    for name in (name for name in here if name in saved and saved[name] != here[name]):
        old, new = saved[name], here[name]
        numbers = type(old) is type(new) and type(old) in (int, float)
        if not (numbers and any(math.isclose(old * factor, new) for factor in factors)) and repr(old) != repr(
            new
        ):
            yield f"{name}: {old} there, {new} here"


def _pairs(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _pairs(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, (list, tuple)):
        yield from _pairs(name, dict(enumerate(value)) | {"length": len(value)})
    elif isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0:
        yield from _pairs(name, value.item())
    elif isinstance(value, str):
        if " at 0x" not in value:
            yield name, f"the text with checksum {zlib.crc32(value.encode(errors='replace')):08x}"
    elif value is None or isinstance(value, bool):
        yield name, value
    elif isinstance(value, (int, float)):
        yield name, int(value) if isinstance(value, int) else float(value)
