"""Where this process stands. None of these waits for another rank."""

from hvdrl.host.placement import placement


def rank() -> int:
    return placement().rank


def size() -> int:
    return placement().size


def local_rank() -> int:
    """This rank's number on its host."""
    return placement().local_rank


def is_main() -> bool:
    return rank() == 0
