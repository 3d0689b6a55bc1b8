"""Turns on the adapter of each library that the job imports, also on a version that it was not tested with."""

import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial, wraps
from importlib import metadata
from types import ModuleType
from typing import Any, Protocol

from hvdrl.base.frames import package_of, user_frames
from hvdrl.base.imports import Callback
from hvdrl.base.messages import log, warn
from hvdrl.base.objects import module_of
from hvdrl.base.patches import Patches, Wrapper
from hvdrl.errors import SetupError

GROUP = "hvdrl.adapters"
_warned: set[str] = set()  # Once for each process, however many jobs it runs.


class _Adapter(Protocol):
    """`hvdrl.Adapter`, which is defined a layer above."""

    def check_version(self, library: ModuleType) -> None: ...
    def install(self, patches: Patches) -> None: ...
    def modules(self, agent: Any) -> list[Any]: ...
    def optimizers(self, agent: Any) -> list[Any]: ...
    def is_local(self, module: Any) -> bool: ...


class Registry:
    """The adapters of one job."""

    def __init__(self, patches: Patches, speaks: bool) -> None:
        self._patches = patches
        self._speaks = speaks
        self._adapters: dict[metadata.EntryPoint, _Adapter] = {}
        self._broken: dict[str, str] = {}  # By library: why its adapter could not be installed.
        self._has_trained = False

    def watch(self, disabled: str | None) -> None:
        """`disabled` names adapters, with commas in between."""
        entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
        off = set(disabled.split(",")) if disabled else set()
        if unknown := off - {name for entry in entries for name in _names(entry)}:
            raise ValueError(
                f"disable_adapters names {min(unknown)!r}, and there is no such adapter. "
                f"The installed ones are: {', '.join(entry.name for entry in entries)}."
            )
        for entry in entries:
            if off & _names(entry):
                log.debug("adapter: %s is off, as disable_adapters asks", entry.name)
            else:
                self._patches.when_imported(entry.name, partial(self._turn_on, entry))

    def parts(self, agent: object) -> list[Any]:
        """What the adapters of the agent's library say that it holds."""
        libraries = _libraries_of(agent)
        return [
            part
            for entry, adapter in self._adapters.items()
            if entry.name in libraries
            for part in (*adapter.modules(agent), *adapter.optimizers(agent))
        ]

    def is_local(self, module: object) -> bool:
        return any(adapter.is_local(module) for adapter in self._adapters.values())

    def require_working(self, in_use: Iterable[object]) -> None:
        """At a step of several ranks. A library trains if its code takes the step, or its modules are in use."""
        self._has_trained = True
        if not self._broken:
            return
        libraries = set(map(package_of, user_frames())).union(*map(_libraries_of, in_use))
        for name in self._broken:
            if name in libraries:
                raise self._misfit(name)

    def _misfit(self, name: str) -> SetupError:
        return SetupError(
            f"The job trains with {name}, and its adapter does not fit this version. {self._broken[name]}\n"
            f"Or set disable_adapters='{name}', to average the gradients and do nothing else."
        )

    def _turn_on(self, entry: metadata.EntryPoint, library: ModuleType) -> None:
        adapter: _Adapter = entry.load()()
        untested = ""
        try:
            adapter.check_version(library)
        except SetupError as error:
            untested = str(error)

        def attempt(step: Callable[[], None]) -> None:
            try:
                step()
            except (SetupError, ImportError, AttributeError) as error:
                if not untested:
                    raise
                turn_off(error)

        def turn_off(error: Exception) -> None:
            patches.undo()
            self._adapters.pop(entry, None)
            self._broken[entry.name] = f"{str(error).partition('. Install ')[0].rstrip('.')}. {untested}"
            log.debug("adapter: %s is off. %s", entry.name, self._broken[entry.name])

        def guarded(wrapper: Wrapper, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """A name may turn out to be missing only when a patch runs."""
            calls: list[None] = []

            @wraps(original)
            def counted(*args: Any, **kwargs: Any) -> Any:
                calls.append(None)
                return original(*args, **kwargs)

            try:
                return wrapper(counted, *args, **kwargs)
            except (AttributeError, ImportError) as error:
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                if not str(frame.f_globals.get("__name__")).startswith(entry.module):
                    raise
                turn_off(error)
                if calls or self._has_trained:
                    raise self._misfit(entry.name) from error
            return original(*args, **kwargs)

        patches = _AttemptedPatches(attempt, guarded if untested else None)
        self._patches.on_undo(patches.undo)
        self._adapters[entry] = adapter
        log.debug("adapter: turning on %s for %s", type(adapter).__name__, entry.name)
        attempt(partial(adapter.install, patches))
        if untested and self._speaks and entry.name not in _warned:
            _warned.add(entry.name)
            if problem := self._broken.get(entry.name):
                warn(f"The adapter for {entry.name} is off, so several ranks cannot train with it. {problem}")
            else:
                warn(
                    f"The adapter for {entry.name} goes on with a version that it was not tested on. {untested}"
                )


class _AttemptedPatches(Patches):
    """One adapter's patches. Those that wait for a later import can fail just as the first ones can."""

    def __init__(self, attempt: Callable[[Callable[[], None]], None], guard: Wrapper | None) -> None:
        super().__init__()
        self._attempt, self._guard = attempt, guard

    def wrapped(self, original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
        return super().wrapped(original, partial(self._guard, wrapper) if self._guard else wrapper)

    def when_imported(self, name: str, callback: Callback) -> None:
        if module := sys.modules.get(name):
            callback(module)
        else:
            super().when_imported(name, lambda module: self._attempt(partial(callback, module)))


def _names(entry: metadata.EntryPoint) -> set[str]:
    """The library's import name, and that of the adapter's module: `stable_baselines3` and `sb3`."""
    return {entry.name.lower(), entry.module.rpartition(".")[2].lower()}


def _libraries_of(thing: object) -> set[str]:
    return {module_of(kind).partition(".")[0] for kind in type(thing).__mro__}
