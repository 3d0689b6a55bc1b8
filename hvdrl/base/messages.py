"""What hvdrl tells the user besides errors: warnings, and its decisions at the debug level."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hvdrl.base.credentials import without_credentials
from hvdrl.base.frames import user_frames
from hvdrl.errors import HvdrlWarning

log = logging.getLogger("hvdrl")


def warn(message: str) -> None:
    """Give an `HvdrlWarning` that points at the user's line."""
    message = without_credentials(message)
    for frame in user_frames():
        warnings.warn_explicit(message, HvdrlWarning, frame.f_code.co_filename, frame.f_lineno)
        return
    warnings.warn(message, HvdrlWarning, stacklevel=2)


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
