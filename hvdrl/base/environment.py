"""What the environment says, and variables that hold for a while."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path


def cache_folder() -> Path:
    """Where hvdrl keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdrl"


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set these inside the block, and restore what was there afterwards."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def defaults(values: Mapping[str, str]) -> AbstractContextManager[None]:
    """Only those that the user has not set."""
    return variables({name: value for name, value in values.items() if name not in os.environ})
