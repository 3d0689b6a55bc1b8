"""Where this process stands. None of these waits for another rank."""

import sys

from hvdrl.base import asked
from hvdrl.base.frames import package_of
from hvdrl.host.placement import placement


def rank() -> int:
    """This process's number in the launch, from 0."""
    asked.number |= _script_asks()
    return placement().rank


def size() -> int:
    """How many ranks the launch has."""
    return placement().size


def local_rank() -> int:
    """This rank's number on its host."""
    asked.number |= _script_asks()
    return placement().local_rank


def is_main() -> bool:
    """Whether this is rank 0, which prints, logs and saves for the job."""
    asked.main |= _script_asks()
    return placement().rank == 0


def _script_asks() -> bool:
    """And not hvdrl or one of its adapters. torch's compiler has no frames."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return bool(compiler and compiler.is_compiling()) or package_of(sys._getframe(2)) != "hvdrl"
