"""An optimizer's hyperparameters: learning rates, betas and whatever else its groups hold."""

import operator
import zlib
from typing import Any

import torch
from torch.optim import Optimizer

from hvdrl.comm.group import Group

Settings = list[dict[str, Any]]
_PLAIN = (float, int, bool, type(None), str)
_NOT_SETTINGS = ("params", "param_names")


def read(optimizer: Optimizer) -> Settings:
    """Numbers and text only. A tensor on a GPU is left out, since reading it would stall the step."""
    return [
        {
            name: value if type(value) in _PLAIN else _plain(value)
            for name, value in group.items()
            if name not in _NOT_SETTINGS
        }
        for group in optimizer.param_groups
    ]


def write(optimizer: Optimizer, settings: Settings) -> None:
    """Give the optimizer the settings that `read` gave on another rank."""
    for group, own, wanted in zip(optimizer.param_groups, read(optimizer), settings, strict=True):
        for name, value in wanted.items():
            if value is ... or own.get(name, ...) == value:
                continue
            if isinstance(group.get(name), torch.Tensor):
                group[name].fill_(value)
            else:
                group[name] = value


def digest(settings: Settings) -> int:
    """A number that stands for the settings in a header."""
    return zlib.crc32(repr(settings).encode())


class Watch:
    """Gives an optimizer's digest at each step, and reads its settings only if one has been replaced."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._digest = 0

    def digest(self, optimizer: Optimizer) -> int:
        values = [value for group in optimizer.param_groups for value in group.values()]
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            self._digest = digest(read(optimizer))
            own = [
                v
                for group in optimizer.param_groups
                for name, v in group.items()
                if name not in _NOT_SETTINGS
            ]
            flat = [item for value in own for item in (value if type(value) is tuple else [value])]
            # A tensor or a list can change in place, so then it is read every time.
            self._values = values if all(type(item) in _PLAIN for item in flat) else []
        return self._digest


def adopt_leaders(group: Group, optimizer: Optimizer) -> list[str]:
    """Give every rank the leader's settings. Returns those that differed, as `name (values)`."""
    found = group.gather("agree on learning rates", read(optimizer))
    write(optimizer, found[group.leader])
    return [
        f"{name} ({', '.join(str(other.get(name)) for other in groups)})"
        for groups in zip(*found.values(), strict=True)
        for name, value in groups[0].items()
        if any(repr(other.get(name)) != repr(value) for other in groups)
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        items = [item if type(item) in _PLAIN else _plain(item) for item in value]
        return ... if ... in items else tuple(items) if isinstance(value, tuple) else items
    on_host = value.is_cpu if isinstance(value, torch.Tensor) else hasattr(value, "item")
    return value.item() if on_host and value.ndim <= 1 and sum(value.shape) <= 1 else ...
