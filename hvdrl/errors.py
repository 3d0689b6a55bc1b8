"""The exceptions and the warning that hvdrl raises."""

import traceback
from typing import NamedTuple


class Failure(NamedTuple):
    """Why a rank stopped, in a form that can be sent to the others."""

    summary: str
    exit_code: int = 1
    interrupted: bool = False
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, RankFailedError):
            return error.cause
        # Hydra prints a script's error, and then exits with a bare code.
        is_bare = type(error) is SystemExit and isinstance(error.code, int)
        cause = error.__context__ if is_bare and isinstance(error.__context__, Exception) else error
        summary = "".join(traceback.format_exception_only(cause)).strip()
        interrupted = isinstance(error, (KeyboardInterrupt, Preempted))
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        code = 130 if isinstance(error, KeyboardInterrupt) else code
        return cls(summary, code, interrupted, "".join(traceback.format_exception(error)))


class HvdrlError(RuntimeError):
    """Base class of hvdrl's own errors."""


class SetupError(HvdrlError):
    """Something that the job needs is missing, or is the wrong version."""


class UnsupportedError(HvdrlError):
    """The code uses a feature under which the ranks would not train one model."""


class SyncError(HvdrlError):
    """The ranks disagree: on what to do next, on their data or on their tensors."""


class CheckpointError(HvdrlError):
    """A checkpoint cannot be written, or is not this job's."""


class Preempted(SystemExit):
    """The ranks have agreed to stop, because of a signal or, with no signal's number, a change of hosts."""

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message, number)
        self.number = number
        self.code = 128 + number

    def __str__(self) -> str:
        return str(self.args[0])


class Terminated(Preempted):
    """A signal has ended a rank that had no loop to save."""


class RankFailedError(HvdrlError):
    """Another rank failed, so this one cannot go on."""

    def __init__(self, failures: dict[int, Failure]) -> None:
        super().__init__(failures)
        rank, cause = min(failures.items())
        self.cause: Failure = cause._replace(summary=f"Rank {rank} failed: {cause.summary}")

    def __str__(self) -> str:
        return self.cause.summary


class HvdrlWarning(UserWarning):
    """The job goes on, but perhaps not as its author meant."""
