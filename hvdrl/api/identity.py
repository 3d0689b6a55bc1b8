"""Where this process stands. None of these waits for another rank."""

from hvdrl.host.placement import placement


def rank() -> int:
    """This process's number in the launch, from 0."""
    return placement().rank


def size() -> int:
    """How many ranks the launch has."""
    return placement().size


def local_rank() -> int:
    """This rank's number on its host."""
    return placement().local_rank


def is_main() -> bool:
    """Whether this is rank 0, which prints, logs and saves for the job."""
    return rank() == 0
