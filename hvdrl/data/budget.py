"""How much of a configured batch falls to this rank."""

from collections.abc import Callable, Sequence

import numpy as np

from hvdrl.base.frames import call_site
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import dealing
from hvdrl.errors import UnsupportedError


def minibatches(held: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """How many samples each rank gives to each minibatch of these `sizes`, if it has `held` so many of their sum."""
    owners = np.repeat(np.arange(len(held)), held)
    spread = owners[
        np.concatenate([(np.arange(own) + 0.5) / max(own, 1) for own in held]).argsort(kind="stable")
    ]
    return np.array(
        [np.bincount(part, minlength=len(held)) for part in np.split(spread, np.cumsum(sizes)[:-1])]
    )


class Budget:
    """Applies the option `batch`, and knows whether anything has asked it to."""

    def __init__(self, state: JobState, group: Group, report: Callable[[int, int, str], None]) -> None:
        """`report` gets a rank's batch, that of a whole step, and a remark."""
        self._state, self._group, self._report = state, group, report
        self.announces = True
        """Whether the first batch is the one to report. An adapter that knows better calls `announce`."""
        self.divides_passes = False
        """Whether a loader's passes are dealt out, so that an epoch has fewer steps."""
        self.cuts_rollouts = False
        self.on_division: Callable[[], None] = lambda: None
        """Called once, before the first batch is divided."""
        self._batch_known = self._honoured = False

    @property
    def splits(self) -> bool:
        return self._state.options.splits and self._state.distributed

    def part(self, count: int) -> range:
        """This rank's, of so many things that one process would have all of."""
        if not self.splits:
            return range(count)
        self._honour()
        return dealing.span(count, self._group.rank, self._state.size)

    def share(self, count: int) -> int:
        return len(self.part(count))

    def batch(self, configured: int, now: bool = True) -> int:
        """How many samples this rank takes for a step, where one process would take `configured`.

        With `now`, the steps from here on are of that batch. A rank with no share takes one that has no weight.
        """
        own = self.share(configured)
        if not self._batch_known and not self._state.on_the_side:
            self._batch_known = True
            if self.announces:
                self._report(own, configured if self.splits else own * self._ranks, "")
        if self.splits and now:
            self.weigh(own, configured)
        return max(own, min(configured, 1))

    def weigh(self, own: int, whole: int) -> None:
        """The steps from here on have that many samples, of which this rank has its `own`."""
        self._honour()
        weight = own * self._state.size / max(whole, 1)
        self._state.rows, self._state.weight = max(own, 1), None if weight == 1 else weight

    def release(self) -> None:
        """No batch is divided any more."""
        self._state.rows, self._state.weight = 0, None

    def announce_again(self) -> None:
        """Another training has begun, whose batch may differ."""
        self._batch_known = False

    def announce(self, own: int, detail: str = "") -> None:
        self._report(own, own * self._ranks, detail)

    def whole_batch(self, configured: int, algorithm: str, reason: str) -> None:
        """For an algorithm that cannot take the steps of one process."""
        if self.splits:
            raise UnsupportedError(
                f"batch='split' is not supported for {algorithm}, {reason}. Leave the option out, or use --sooner."
            )
        self.batch(configured)

    @property
    def saves_time(self) -> bool:
        """Whether a rank has less to do than one process would."""
        options = self._state.options
        return options.sooner or options.splits or self.divides_passes

    def require_honoured(self) -> None:
        """At the first step: an option that nothing has acted on must not pass in silence."""
        options = self._state.options
        if options.splits and not self._honoured:
            raise UnsupportedError(
                f"{call_site()}: batch='split' needs an adapter or a DataLoader, through which hvdrl can divide "
                "the batch, and this step used neither. Draw hvdrl.share(batch_size) samples yourself."
            )
        if options.rollout_quorum and not self.cuts_rollouts:
            raise UnsupportedError(
                f"{call_site()}: rollout_quorum needs an adapter that can end a rollout early, as that of "
                "Stable-Baselines3 can for its on-policy algorithms, and this step is in none. Leave the option out."
            )

    def _honour(self) -> None:
        if not self._honoured:
            self._honoured = True
            self.on_division()

    @property
    def _ranks(self) -> int:
        return self._state.size if self._state.distributed else 1
