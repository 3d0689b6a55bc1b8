"""Changes to other libraries that can all be undone."""

import functools
import inspect
import operator
import posix
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import compress, repeat
from types import ModuleType
from typing import Any

from hvdrl.base import environment
from hvdrl.base.imports import Callback, ImportWatch, Namespace, holders
from hvdrl.base.messages import log
from hvdrl.errors import SetupError

Wrapper = Callable[..., Any]
_ABSENT = object()


class Patches:
    """A stack of patches, undone in reverse.

    A wrapper is called as `wrapper(original, *args, **kwargs)`. While the stack is paused, and once it
    is undone, a reference that someone kept to a patched function leads straight to the original.
    """

    def __init__(self) -> None:
        self.active = True
        """False while the stack is paused, and once it is undone."""
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a class's method or property, or a module's function."""
        found = _find(owner, name)
        if isinstance(found, property):
            self.replace(owner, name, found.getter(self.wrapped(found.__get__, wrapper)))
        elif isinstance(found, (staticmethod, classmethod)):
            self.replace(owner, name, type(found)(self.wrapped(found.__func__, wrapper)))
        elif isinstance(found, functools.partialmethod):
            self.replace(owner, name, self.wrapped(getattr(owner, name), wrapper))
        else:
            self.replace(owner, name, self.wrapped(found, wrapper))

    def wrap_everywhere(self, module: ModuleType, name: str, wrapper: Wrapper) -> None:
        """Wrap a function in its own module and in every module that imported it by name."""
        replace_everywhere(self, module, name, lambda original: self.wrapped(original, wrapper))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. If other code replaces it in turn, undoing leaves that code's value."""
        log.debug("patch: %s.%s", _name_of(owner), name)
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def set_variables(self, variables: Mapping[str, str]) -> None:
        """Set environment variables."""
        log.debug("patch: the variables %s", ", ".join(variables))
        self._undo.enter_context(environment.variables(variables))

    def when_imported(self, name: str, callback: Callback) -> None:
        """Call back with the module: now if it is loaded, or else once something imports it."""
        if sys.modules.get(name) is not None:
            callback(sys.modules[name])
            return
        watch = ImportWatch(name, callback)
        sys.meta_path.insert(0, watch)
        self.on_undo(lambda: sys.meta_path.remove(watch))

    def on_undo(self, callback: Callable[[], object]) -> None:
        """Call this when the stack is undone."""
        self._undo.callback(callback)

    def wrapped(self, original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
        """Return the function that `wrap` would install, without installing it."""

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, every wrapped function leads straight to the original."""
        before, self.active = self.active, False
        try:
            yield
        finally:
            self.active = before

    def undo(self) -> None:
        """Restore everything, the latest patch first."""
        self.active = False
        self._undo.close()


def layer_of(patches: Patches) -> Patches:
    """More patches on the same stack, which can be paused by themselves."""
    layer = Patches()
    layer._undo = patches._undo
    patches.on_undo(lambda: setattr(layer, "active", False))
    return layer


def replace_everywhere(
    patches: Patches,
    module: ModuleType,
    name: str,
    make: Callable[[Any], object],
    aliases: tuple[str, ...] = (),
) -> None:
    """Replace a function in its own module and in every module that imported it, by its name or one of those."""
    original, usual = _find(module, name), (name, *aliases)
    patched = make(original)
    log.debug("patch: %s.%s, wherever it was imported", module.__name__, name)
    places: list[tuple[Namespace, str]] = []

    def restore() -> None:
        for names, key in places:
            if names.get(key) is patched:
                names[key] = original
        if sys.getrefcount(patched) > unbound:  # It has been imported since. A search takes milliseconds.
            _rebind(usual, patched, original)

    unbound = sys.getrefcount(patched)
    places += _rebind(usual, original, patched)
    patches.on_undo(restore)


def _name_of(owner: Any) -> str:
    if isinstance(owner, type):
        return f"{owner.__module__}.{owner.__qualname__}"
    return getattr(owner, "__name__", type(owner).__name__)


def _find(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name, _ABSENT)
    if found is _ABSENT:
        raise SetupError(
            f"hvdrl needs {owner.__name__}.{name}, which this version of the library lacks. "
            "Install a version that hvdrl supports, or a newer hvdrl."
        )
    return found


def _rebind(usual: tuple[str, ...], old: object, new: object) -> list[tuple[Namespace, str]]:
    """Installed libraries are searched under the usual name only: there are too many names in them."""
    installed, own = holders(usual)
    # Python's importer calls `posix`, and should see the real files.
    places = [
        (names, name) for names, name in installed if names.get(name) is old and names is not vars(posix)
    ]
    places += [
        (names, name)
        for names in own
        for name in list(compress(list(names), map(operator.is_, list(names.values()), repeat(old))))
    ]
    for names, name in places:
        names[name] = new
    return places
