"""Compares the settings that the ranks hand to a library."""

import inspect
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch.nn import Module

from hvdrl.base.frames import call_site
from hvdrl.base.objects import attributes
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError
from hvdrl.sync import local

_LISTED = 12


def settings_of(agents: Mapping[str, Any]) -> dict[str, float]:
    """The floats that they, and the modules in them, keep from their constructors."""
    own = local.ids()
    found: dict[str, float] = {}
    for name, agent in agents.items():
        for path, part in agent.named_modules(prefix=name) if isinstance(agent, Module) else [(name, agent)]:
            floats = {key: value for key, value in attributes(part) if isinstance(value, float)}
            if floats and id(part) not in own:
                given = set(_constructor_arguments(type(part)))
                found |= {f"{path}.{key}": value for key, value in floats.items() if key.lstrip("_") in given}
    return found


def require_same(group: Group, settings: Mapping[str, Any]) -> None:
    """A collective. Of the settings that every rank has, it compares the numbers."""
    own = {
        path: (value, local.is_setting(path.rpartition(".")[2], value))
        for path, value in settings.items()
        if isinstance(value, Real) and value == value  # NaN differs from itself.
    }
    ranks, lines = group.gather("compare the settings", own), []
    for path in next(iter(ranks.values())):
        if all(path in found for found in ranks.values()):
            values, declared = zip(*(found[path] for found in ranks.values()), strict=True)
            if len(set(values)) > 1 and not all(declared):
                lines.append(f"  {path}: {', '.join(map('{} on rank {}'.format, values, ranks))}\n")
    if lines:
        raise SyncError(
            f"{call_site()}: the ranks are about to train one model with different settings:\n"
            f"{''.join(lines[:_LISTED])}Draw them inside `with hvdrl.same_random():`, or compute them from "
            "hvdrl.mean(). If they are meant to differ, pass each value or its name to hvdrl.local()."
        )


def _constructor_arguments(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            yield from inspect.signature(constructor).parameters
