"""Turns users' names and values into ones that MLflow accepts."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

MAX_KEY = 250
MAX_PARAM = 6000
PHASE, ONLINE = "hvdrl/phase", "hvdrl/online"
"""These metrics have a point where a training's steps start over, and where an offline or online loop begins."""


class Keys:
    """Gives each name a valid key. Different names never share one."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, name: str) -> str:
        if name not in self._keys:
            marked, plain = spellings(name)
            self._keys[name] = marked if len(plain) > MAX_KEY or plain in self._taken else plain
            self._taken.add(self._keys[name])
        return self._keys[name]


def spellings(name: str) -> tuple[str, str]:
    """The keys that a name can get: the one that is only its own, and the plain one."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.\.|^\.$", "_", part) for part in parts if part) or "_"
    return f"{key[: MAX_KEY - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}", key


def flatten(values: Mapping[Any, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dictionaries, with their keys joined into one name."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{name}{separator}")
        else:
            yield f"{prefix}{name}", value


def as_number(value: Any) -> float | None:
    """Of a number, a boolean, or an array or tensor with one element."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return None
