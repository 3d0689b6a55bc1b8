"""Has glibc keep the memory of one step's activations for the next."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20  # The most that glibc allows.
_KEPT = 256 << 20


def keep_freed_memory() -> None:
    """Otherwise each step faults those pages in again, at a pace that differs by rank, so ranks wait too."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT)
