"""When a checkpoint is due."""

from time import monotonic

from hvdrl.options import seconds


class Schedule:
    """By steps all ranks come to the same answer. By time they have to ask rank 0."""

    def __init__(self, every: int | str, step: int) -> None:
        self._steps = every if isinstance(every, int) else None
        self._seconds = seconds(every) if isinstance(every, str) else None
        self.saved(step)

    def saved(self, step: int) -> None:
        """Count from this step, and from now."""
        self._step, self._time = step, monotonic()

    def due_by_steps(self, step: int) -> bool:
        """Whether a multiple of the interval has been reached since the last save."""
        return self._steps is not None and step // self._steps > self._step // self._steps

    def due_by_time(self) -> bool:
        """Whether the interval has passed on this rank's clock."""
        return self._seconds is not None and monotonic() - self._time >= self._seconds
