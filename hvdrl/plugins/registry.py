"""Turns on the adapter of each library that the job imports."""

from functools import partial
from importlib import metadata
from types import ModuleType
from typing import Any

from hvdrl.plugins.adapter import Adapter
from hvdrl.plugins.patches import Patches

GROUP = "hvdrl.adapters"


class Registry:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._adapters: list[tuple[str, Adapter]] = []

    def watch(self) -> None:
        for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name):
            self._patches.when_imported(entry.name, partial(self._turn_on, entry))

    def parts(self, agent: object) -> list[Any]:
        """What the adapters of the agent's library say that it holds."""
        libraries = {cls.__module__.partition(".")[0] for cls in type(agent).__mro__}
        return [
            part
            for library, adapter in self._adapters
            if library in libraries
            for part in (*adapter.modules(agent), *adapter.optimizers(agent))
        ]

    def is_local(self, module: object) -> bool:
        return any(adapter.is_local(module) for _, adapter in self._adapters)

    def _turn_on(self, entry: metadata.EntryPoint, library: ModuleType) -> None:
        adapter: Adapter = entry.load()()
        adapter.check_version(library)
        adapter.install(self._patches)
        self._adapters.append((entry.name, adapter))
