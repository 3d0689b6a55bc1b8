"""How a job ends when one of its ranks fails."""

from hvdrl.comm import elastic
from hvdrl.comm.world import GRACE, RECORDING, World
from hvdrl.errors import Failure, Preempted
from hvdrl.intercept import exits, script_mlflow
from hvdrl.report import failure as printing
from hvdrl.report.run import Run

_ECHO = 0.5  # How long a rank above 0 waits to learn whether a lower rank prints the same error.


def fail(world: World | None, run: Run, error: BaseException) -> None:
    """Show the error once, end the MLflow run, and end the other ranks."""
    if world:
        _fail_together(world, run, error)
        return
    if isinstance(error, Preempted):  # Python prints any other.
        printing.show(error, 0)
    exits.mask_at_exit(error)
    record(None, run, Failure.of(error))


def record(world: World | None, run: Run, failure: Failure) -> None:
    """End the run, within the time that a failed rank waits for that."""
    status = "KILLED" if failure.interrupted else "FAILED"
    if world is None or world.place.rank == 0:
        script_mlflow.keep_status_at_exit(status)
    run.end(status, f"{failure.summary}\n\n{failure.traceback}", seconds=RECORDING - 1 if world else None)


def _fail_together(world: World, run: Run, error: BaseException) -> None:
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

    if rank == 0 or lockstep.mid_collective or lockstep.failure:
        show()
    met = lockstep.failure is not None
    if not met and not lockstep.mid_collective:
        wait = lockstep.announce(failure)
        failures = wait(_ECHO)
        if failures is None:
            show()
            failures = wait(GRACE - _ECHO)
        elif not any(other < rank and found.summary == failure.summary for other, found in failures.items()):
            show()
        met = failures is not None
    record(world, run, lockstep.failure.cause if lockstep.failure else failure)
    if not met:
        world.abort(failure)
    exits.mute_at_exit(error)
