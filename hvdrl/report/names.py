"""Turns users' names and values into ones that MLflow accepts."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

MAX_KEY = 250
MAX_PARAM = 6000


class Keys:
    """Gives each name a valid key. Different names never share one."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._keys:
            parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
            key = "/".join(re.sub(r"^\.\.|^\.$", "_", part) for part in parts if part) or "_"
            if len(key) > MAX_KEY or key in self._keys.values():
                key = f"{key[: MAX_KEY - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"
            self._keys[name] = key
        return self._keys[name]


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
