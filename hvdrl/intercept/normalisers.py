"""The methods of normalisers, which show what a rank has seen by itself, and of what may turn out to be one."""

import functools
import inspect
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from hvdrl.base.frames import in_script
from hvdrl.base.objects import ENVIRONMENT_USES, WeakById, is_environment, is_users, module_of
from hvdrl.base.patches import Patches
from hvdrl.host import cuda
from hvdrl.host.workers import Workers
from hvdrl.intercept.methods import Watched
from hvdrl.sync import normalisers, roles
from hvdrl.sync.statistics import Statistics
from hvdrl.sync.walk import visit

_CALLS, _CHANGES = (
    256,
    24,
)  # After so many calls of a method, or so many that changed numbers, it is no update.


class Follower:
    """Patches the classes of the normalisers and the candidates that it is shown."""

    def __init__(self, patches: Patches, statistics: Statistics | None) -> None:
        """In a worker there are no `statistics`, and it only learns."""
        self._patches = patches
        self._statistics = statistics
        self._followed: set[type] = set()
        self._candidates = WeakById()  # With their first and their latest numbers, once called.
        self._tries: Counter[object] = Counter()

    def follow(self, things: Iterable[Any]) -> None:
        for outer in things:
            for thing in outer.modules() if issubclass(type(outer), Module) else [outer]:
                if not hasattr(type(thing), "__weakref__"):
                    continue
                if normalisers.is_normaliser(thing):
                    if not isinstance(thing, Module):  # That says by itself when it is loaded.
                        self._watch(type(thing), known=True)
                elif roles.is_candidate(thing):
                    self._candidates[thing] = self._candidates.get(thing)
                    self._watch(type(thing), known=False)

    def _watch(self, found: type, known: bool) -> None:
        for kind in {
            base for base in found.__mro__ if known or is_users(base) == is_users(found)
        } - self._followed:
            self._followed.add(kind)
            for name, function in list(vars(kind).items()) if _is_own(kind) else ():
                is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
                is_use = name in ENVIRONMENT_USES and is_environment(found)
                if inspect.isfunction(function) and not is_special and not is_use:
                    choose = functools.partial(self._choose, self._wrapped(function))
                    self._patches.replace(kind, name, Watched(function, choose))

    def _choose(self, wrapped: Any, function: Any, thing: object) -> Any:
        if not self._patches.active:
            return function
        if self._tries[function] < _CALLS and thing in self._candidates:
            return wrapped
        is_followed = self._statistics and not isinstance(thing, Module) and normalisers.is_normaliser(thing)
        return wrapped if is_followed else function

    def _wrapped(self, function: Any) -> Any:
        @functools.wraps(function)
        def call(thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            arguments, run = [*args, *kwargs.values()], functools.partial(function, thing, *args, **kwargs)
            if torch.compiler.is_compiling() or cuda.is_capturing_now() or not self._patches.active:
                return run()
            if not normalisers.is_normaliser(thing):
                return self._try(function, thing, arguments, run) if self._tries[function] < _CALLS else run()
            self._adopt(thing)
            if self._statistics is None or isinstance(thing, Module):
                return run()
            return self._statistics.calling(thing, arguments, run)

        return call

    def _try(self, function: Any, thing: object, arguments: list[Any], run: Callable[[], Any]) -> Any:
        before, seen = roles.snapshot(thing), self._candidates.get(thing)
        if seen is None or roles.changed(seen[1], before):
            self._candidates[thing] = before, before
        result = run()
        if thing not in self._candidates:  # An inner call has shown what it is.
            return result
        after = roles.snapshot(thing)
        self._candidates[thing] = self._candidates[thing][0], after
        is_update = len(roles.changed(before, after)) >= 3
        self._tries[function] += _CALLS // _CHANGES if is_update else 1
        if is_update and (found := roles.learn(before, after, arguments)):
            normalisers.remember(type(thing), found)
            for known in list(filter(normalisers.is_normaliser, self._candidates)):
                self._adopt(known)
        return result

    def _adopt(self, normaliser: object) -> None:
        seen = self._candidates.pop(normaliser)
        found = normalisers.fields(normaliser)
        if seen and self._statistics and found.keys() <= seen[0].keys():
            self._statistics.note_learned(normaliser, normalisers.moments(found, seen[0]))


def install(patches: Patches, statistics: Statistics, workers: Workers) -> Callable[[Iterable[Any]], None]:
    """Returns a function that follows the normalisers among some things, and in their workers."""
    follower = Follower(patches, statistics)
    reached = WeakById()

    def load(original: Callable[..., None], module: Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if normalisers.is_normaliser(module):
            statistics.note_loaded(module)

    def unpickle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It may give the first normaliser of its class."""
        found = original(*args, **kwargs)
        if in_script(sys._getframe(2)):
            follower.follow(filter(normalisers.is_normaliser, visit([("", found)]).values()))
        return found

    def follow(things: Iterable[Any]) -> None:
        follower.follow(things := list(things))
        for envs in filter(workers.has_them, things):
            if not reached.get(envs):
                reached[envs] = workers.run(envs, _follow_in_worker) is not None

    patches.wrap(Module, "_load_from_state_dict", load)
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        patches.wrap(module, name, unpickle)
    return follow


def _follow_in_worker(env: object) -> None:
    Follower(Patches(), None).follow(visit([("", env)]).values())


def _is_own(kind: type) -> bool:
    return not module_of(kind).startswith(("torch.", "builtins", "abc", "typing", "collections"))
