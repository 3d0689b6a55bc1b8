"""How a job on several ranks ends when one of them fails."""

from collections.abc import Callable

from hvdrl.comm import elastic
from hvdrl.comm.world import GRACE, World
from hvdrl.errors import Failure, Preempted
from hvdrl.report import failure as printing

_ECHO = 0.5  # How long a rank above 0 waits to learn whether a lower rank prints the same error.


def fail_together(world: World, error: BaseException, record: Callable[[Failure], None]) -> None:
    """Show the error and tell the other ranks, which raise in turn. If they do not come, abort the job."""
    lockstep, rank = world.lockstep, world.place.rank
    failure = Failure.of(error)
    shown = False
    if not isinstance(error, Preempted) or error.number:
        elastic.give_up(failure.exit_code)

    def show() -> None:
        nonlocal shown
        if not shown and error is not lockstep.failure:
            shown = True
            printing.show(error, rank)

    if rank == 0 or lockstep.torn or lockstep.failure:
        show()
    met = lockstep.failure is not None
    if not met and not lockstep.torn:
        wait = lockstep.announce(failure)
        failures = wait(_ECHO)
        if failures is None:
            show()
            failures = wait(GRACE - _ECHO)
        elif not any(other < rank and found.summary == failure.summary for other, found in failures.items()):
            show()
        met = failures is not None
    record(lockstep.failure.cause if lockstep.failure else failure)
    if not met:
        world.abort(failure)
    printing.mute_at_exit(error)
