"""What hvdrl tells the user besides errors: warnings, and its decisions at the debug level."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hvdrl.base.credentials import without_credentials
from hvdrl.base.frames import user_frames
from hvdrl.errors import HvdrlWarning

log = logging.getLogger("hvdrl")
log.setLevel(log.level or logging.INFO)  # A root logger at DEBUG is meant for the script's own lines.


def warn(message: str) -> None:
    """Give an `HvdrlWarning` that points at the user's line. Only a filter that means hvdrl's can hide it."""
    with warnings.catch_warnings():
        warnings.filters = [entry for entry in warnings.filters if not _hides_all(*entry)]
        warnings.warn_explicit(without_credentials(message), HvdrlWarning, *_place())


def _hides_all(action: str, text: re.Pattern[str] | None, category: object, *place: object) -> bool:
    return action == "ignore" and not (text and text.pattern.strip(".*")) and category is not HvdrlWarning


def _place() -> tuple[str, int]:
    """Once the script has ended, only what has started it is still running."""
    for frame in user_frames():
        file = frame.f_code.co_filename
        if file != "<string>" and os.path.basename(file) != "hvdrl":
            return file, frame.f_lineno
    return sys.argv[0], 0


@contextmanager
def debug_output() -> Iterator[None]:
    """Inside, the debug level goes to standard error, and not to the script's own handlers as well."""
    handler, level, propagate = logging.StreamHandler(sys.stderr), log.level, log.propagate
    handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
