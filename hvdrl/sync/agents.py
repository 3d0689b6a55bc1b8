"""The plain settings of what is being trained, and their comparison between ranks.

An agent also holds counters and statistics, which are each rank's own. A setting is told from these by its name,
by being an argument of the constructor, or by being assigned nowhere else.
"""

import argparse
import functools
import inspect
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hvdrl.base.frames import in_script, is_installed, user_frames
from hvdrl.base.messages import log
from hvdrl.base.objects import attributes, reference
from hvdrl.base.source import reassigned_attributes
from hvdrl.comm.group import Group
from hvdrl.sync import local
from hvdrl.sync.walk import script_variables

_KNOWN = re.compile(
    r"gamma|tau|polyak|(gae_)?la?mb?da_?|lam|(\w+_)?(lr|learning_rate|coeff?|coefficient|weight_decay)|lr_\w+|"
    r"(clip|cliprange)(_(range|eps|epsilon|ratio|param))?|discount_factor|target_(kl|entropy)|reward_scale|max_grad_norm"
)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({words.replace(' ', '|')})(_|$)", re.IGNORECASE)


_OWN = _any_word(
    "seed rank device gpu cuda pid port host worker proc main master id index time date timestamp dir path file "
    "folder name tag run log logging verbose print progress debug render video save track wandb tensorboard eval "
    "global episode current cur best count score last start mean avg done"
)
"""What belongs to a rank, to its output, or to the moment."""
_EXPLORATION = _any_word("eps epsilon explore exploration noise sigma std beta")
"""What often decays with a rank's own episodes."""
_CONFIGURATION = re.compile(
    r"(conf(ig)?|cfg|args|arguments|hps?|param(eter)?s|opts?|options|settings)$", re.I
)
_STAMPED = re.compile(r"\d{4}|/")
_WIDTH, _LISTED = 256, 12
_MONTH = 2_600_000  # Seconds.


class Agents:
    """Remembers the agents and configurations that the job has seen, under paths that the ranks have in common."""

    def __init__(self, group: Group, say: Callable[[str], None], is_local: Callable[[Any], bool]) -> None:
        self._group = group
        self._say = say
        self._is_local = is_local
        self._holders: dict[str, Callable[[], Any]] = {}
        self._known: set[str] = set()  # Those that have been reported or declared.

    def learn(self, things: Mapping[str, Any]) -> None:
        """From all that a visit has found."""
        self._holders = {path: ref for path, ref in self._holders.items() if ref() is not None}
        known = {id(ref()) for ref in self._holders.values()}
        for path, thing in things.items():
            if id(thing) not in known and (_is_configuration(path, thing) or _is_agent(thing)):
                self._holders[path] = reference(thing)

    def compare(self) -> None:
        """A collective. Report each setting that all ranks have, with different values."""
        own = {
            path: (repr(value), local.is_setting(path.rpartition(".")[2], value))
            for path, value in self._read()
            if path not in self._known
        }
        log.debug("settings: comparing %s", ", ".join(own) or "none")
        ranks = self._group.gather("compare the settings", own)
        lines = []
        for path in next(iter(ranks.values())):
            entries = {rank: found[path] for rank, found in ranks.items() if path in found}
            if len(entries) == len(ranks) and len({value for value, _ in entries.values()}) > 1:
                self._known.add(path)
                if not all(declared for _, declared in entries.values()):
                    lines.append(
                        f"  {path}: " + ", ".join(f"{v} on rank {r}" for r, (v, _) in entries.items())
                    )
        if lines:
            more = [f"  and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)
            self._say(
                "\n".join(["The ranks train one model with different settings:", *lines[:_LISTED], *more])
                + "\nDraw them inside `with hvdrl.same_random():`, or compute them from hvdrl.mean(). "
                "If they are meant to differ, pass each value or its name to hvdrl.local()."
            )

    def forget_reported(self) -> None:
        """The next training's settings are others, under the same names."""
        self._known.clear()

    def _read(self) -> Iterator[tuple[str, Any]]:
        files = frozenset(frame.f_code.co_filename for frame in user_frames() if in_script(frame))
        for name, value in script_variables().items():
            if _is_constant(name):
                yield from _plain(name, value)
        own = local.ids()
        for path, ref in self._holders.items():
            thing = ref()
            if thing is None or local.holds(thing):
                continue
            if _is_configuration(path, thing):
                yield from _fields(path, thing, depth=2)
                continue
            for inner, part in (
                thing.named_modules(prefix=path) if isinstance(thing, Module) else [(path, thing)]
            ):
                if id(part) not in own and not self._is_local(part):
                    for name, value in attributes(part):
                        if _is_setting(type(part), name, files):  # type: ignore[arg-type]
                            yield from _plain(f"{inner}.{name}", value)
                            if _KNOWN.fullmatch(name):  # Such as a schedule.
                                yield from _fields(f"{inner}.{name}", value, depth=1)


def _is_agent(thing: object) -> bool:
    kind = type(thing)
    if issubclass(kind, (Optimizer, LRScheduler)):  # Learning rates are compared at each step.
        return False
    return issubclass(kind, Module) or any(
        issubclass(type(v), (Module, Optimizer)) for _, v in attributes(thing)
    )


def _is_configuration(path: str, thing: object) -> bool:
    kind = type(thing)
    if issubclass(kind, (Module, list, tuple)):
        return False
    named = _CONFIGURATION.fullmatch(re.split(r"[._]", path)[-1]) or _CONFIGURATION.search(kind.__name__)
    return bool(named) or kind is argparse.Namespace


@functools.lru_cache(maxsize=8192)
def _may_be_shared(name: str) -> bool:
    return bool(_KNOWN.fullmatch(name.lower())) or not _OWN.search(name)


@functools.lru_cache(maxsize=8192)
def _is_constant(name: str) -> bool:
    """For one of the script's variables."""
    shouted = name.isupper() and len(name) > 2 and _may_be_shared(name) and not _EXPLORATION.search(name)
    return shouted or bool(_KNOWN.fullmatch(name.lower()))


@functools.lru_cache(maxsize=8192)
def _is_setting(kind: type, attribute: str, running: frozenset[str]) -> bool:
    name = attribute.lstrip("_")
    if _KNOWN.fullmatch(name):
        return True
    if not _may_be_shared(name):
        return False
    constructors = [vars(base).get("__init__") for base in kind.__mro__]
    codes = [inspect.unwrap(found).__code__ for found in constructors if inspect.isfunction(found)]
    given = any(name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] for code in codes)
    if given and not _EXPLORATION.search(name):
        return True
    own = [code for code in codes if attribute in code.co_names and not is_installed(code.co_filename)]
    if not (given or own):
        return False
    files = {getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in kind.__mro__}
    return not any(attribute in reassigned_attributes(file) for file in files | running)


def _fields(path: str, thing: Any, depth: int) -> Iterator[tuple[str, Any]]:
    pairs = list(dict.items(thing)) if issubclass(type(thing), dict) else attributes(thing)
    for name, value in pairs if len(pairs) <= _WIDTH and not isinstance(thing, (Module, Optimizer)) else ():
        if isinstance(name, str) and not name.startswith("_") and _may_be_shared(name):
            yield from _plain(f"{path}.{name}", value)
            if depth and (type(value) is dict or type(value).__module__ == type(thing).__module__):
                yield from _fields(f"{path}.{name}", value, depth - 1)


def _plain(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = value.item() if issubclass(type(value), np.generic) else value
    items = value if type(value) is tuple and len(value) <= _LISTED else (value,)
    if all(type(item) in (bool, int, float, str) and not _is_stamp(item) for item in items):
        yield path, value


def _is_stamp(value: float | str) -> bool:
    """Whether it looks like the reading of a clock, or like a path."""
    if isinstance(value, str):
        return bool(_STAMPED.search(value))
    return abs(value - time.time()) < _MONTH or (10 < value <= time.monotonic() and round(value, 4) != value)
