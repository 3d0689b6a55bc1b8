"""Prints a rank's failure, once."""

import sys
import traceback

from hvdrl.errors import Preempted
from hvdrl.report.credentials import without_credentials


def show(error: BaseException, rank: int) -> None:
    """Print the traceback with its rank, or rank 0's one line for a job that was told to stop."""
    if isinstance(error, Preempted):
        print(f"\nhvdrl: {error}\n" * (rank == 0), end="", file=sys.__stderr__, flush=True)
        return
    text = without_credentials("".join(traceback.format_exception(error)))
    print(f"hvdrl: rank {rank} failed.\n{text}", end="", file=sys.__stderr__, flush=True)
