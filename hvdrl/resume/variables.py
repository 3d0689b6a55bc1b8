"""The variables of running code, and of modules, which a checkpoint reads and sets."""

from collections import Counter
from types import FrameType
from typing import Any

from hvdrl.base.frames import assign, in_script, is_installed, package_of, user_frames


class Variables:
    """Those of one frame, or a module's globals. An installed module has none that count."""

    def __init__(self, scope: FrameType | dict[str, Any], only: tuple[str, ...] | None = None) -> None:
        self._scope, self._only = scope, only

    def read(self) -> dict[str, Any]:
        scope = self._scope
        if isinstance(scope, dict) and self._only is None and not _is_users(scope):
            return {}
        found = dict(scope if isinstance(scope, dict) else scope.f_locals)
        return {
            name: value
            for name, value in found.items()
            if not str(name).startswith(("__", ".", "@")) and (self._only is None or name in self._only)
        }

    def set(self, name: str, value: Any) -> None:
        if isinstance(self._scope, dict):
            self._scope[name] = value
        elif name in (code := self._scope.f_code).co_varnames + code.co_cellvars + code.co_freevars:
            assign(self._scope, name, value)


def running(with_caller: bool) -> dict[str, Any]:
    """The script's, by function, and then by module. `with_caller` adds the loop's frame, even if installed."""
    frames = [frame for frame in user_frames() if package_of(frame) not in ("tqdm", "rich")]
    chosen = [frame for frame in frames if in_script(frame) or (with_caller and frame is frames[0])]
    functions = [
        (frame.f_code.co_name, Variables(frame)) for frame in chosen if frame.f_locals is not frame.f_globals
    ]
    modules = {id(frame.f_globals): frame.f_globals for frame in chosen}.values()
    found: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for name, scope in [*functions, *((f"module {names.get('__name__')}", names) for names in modules)]:
        counts[name] += 1
        found[f"{name} {counts[name]}:"] = scope
    return found


def _is_users(names: dict[str, Any]) -> bool:
    name, file = str(names.get("__name__")), names.get("__file__")
    if str(getattr(names.get("__spec__"), "name", name)).partition(".")[0] == "hvdrl":
        return False
    return name == "__main__" or not (file is None or is_installed(file))
