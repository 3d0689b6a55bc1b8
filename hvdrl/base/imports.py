"""Lists the modules that are loaded, and runs a callback as soon as another has been imported."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hvdrl.base.frames import is_installed

Callback = Callable[[ModuleType], None]
Namespace = dict[str, Any]

_loaded: list[ModuleType] = []


def namespaces() -> tuple[list[Namespace], list[Namespace]]:
    """Those of the loaded modules: first the installed ones, and then the user's own."""
    global _loaded
    if (loaded := list(sys.modules.values())) != _loaded:
        _loaded = loaded
        _namespaces.cache_clear()
        _having.cache_clear()
    return _namespaces()


def holders(names: tuple[str, ...]) -> tuple[list[tuple[Namespace, str]], list[Namespace]]:
    """The installed modules' namespaces that have one of these names, each with that name, and all the user's."""
    installed, own = namespaces()
    size = sum(map(len, installed))
    return [(found, name) for name in names for found in _having(name, size)], own


@functools.lru_cache(maxsize=256)
def _having(name: str, size: int) -> list[Namespace]:
    """The `size` of all the namespaces changes when one gains a name."""
    return [names for names in _namespaces()[0] if name in names]


@functools.lru_cache(maxsize=1)  # A job asks dozens of times, and there may be ten thousand modules.
def _namespaces() -> tuple[list[Namespace], list[Namespace]]:
    installed: list[Namespace] = []
    own: list[Namespace] = []
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars(module)`: that would make a lazy module load itself.
            names = object.__getattribute__(module, "__dict__")
            file = names.get("__file__")
            (
                installed if is_installed(file) or not (file or names.get("__name__") == "__main__") else own
            ).append(names)
    return installed, own


class ImportWatch(MetaPathFinder):
    """On `sys.meta_path`, calls back each time that module `name` has been executed."""

    def __init__(self, name: str, callback: Callback) -> None:
        self._name = name
        self._callback = callback

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec, self._callback)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(self, spec: ModuleSpec, callback: Callback) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
