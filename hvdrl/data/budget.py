"""How much of a configured batch, or of a configured number of environment steps, falls to this rank."""

from collections.abc import Callable

from hvdrl.base.frames import call_site
from hvdrl.base.state import JobState
from hvdrl.errors import UnsupportedError


class Budget:
    """Applies the options `batch` and `timesteps`, and knows whether anything has asked it to."""

    def __init__(self, state: JobState, report: Callable[[int, int, str], None]) -> None:
        """`report` gets a rank's batch, that of a whole step, and a remark."""
        self._state = state
        self._report = report
        self.announces = True
        """Whether the first batch is the one to report. An adapter that knows better calls `announce`."""
        self.divides_passes = False
        """Whether a loader's passes are dealt out, so that an epoch has fewer steps."""
        self.cuts_rollouts = False
        self._batch_known = self._steps_known = self._has_adapter = False

    def batch(self, configured: int, by_loader: bool = False) -> int:
        """How many samples this rank takes per step, where one process would take `configured`."""
        self._has_adapter = self._has_adapter or not by_loader
        ranks = self._ranks
        split = self._state.options.batch == "split"
        if split and configured % ranks:
            raise ValueError(
                f"{call_site()}: batch='split' cannot divide a batch of {configured} among {ranks} ranks. "
                f"Use a multiple of {ranks}, such as {configured + -configured % ranks}, or batch='per_rank'."
            )
        own = configured // ranks if split else configured
        if not self._batch_known and not self._state.on_the_side:
            self._batch_known = True
            if self.announces:
                self.announce(own)
        return own

    def announce_again(self) -> None:
        """Another training has begun, whose batch may differ."""
        self._batch_known = False

    def announce(self, own: int, detail: str = "") -> None:
        self._report(own, own * self._ranks, detail)

    def whole_batch(self, configured: int, algorithm: str) -> None:
        """For an algorithm whose other settings follow its batch size, as an on-policy one's rollout does."""
        if self._state.options.batch == "split" and self._ranks > 1:
            raise UnsupportedError(
                f"batch='split' is not supported for {algorithm}, whose other settings follow its batch size. "
                "Divide that, and the length of a rollout if it has one, by hvdrl.size() yourself."
            )
        self.batch(configured)

    def steps(self, configured: int, unit: int = 1) -> int:
        """How many environment steps this rank takes. A share is rounded up to a multiple of `unit`."""
        self._steps_known = True
        if self._state.options.timesteps == "per_rank" or self._ranks == 1:
            return configured
        return int(-(-configured // (self._ranks * unit)) * unit)

    def whole_steps(self, library: str) -> None:
        """For a library whose script decides how long the training is."""
        if self._state.options.timesteps == "split" and self._ranks > 1:
            raise UnsupportedError(
                f"timesteps='split' is not supported for {library}, where hvdrl does not see how many environment "
                "steps the training takes. Divide its length by hvdrl.size() yourself."
            )

    @property
    def steps_ignored(self) -> bool:
        """Whether `timesteps` has had nothing to divide so far."""
        return self._state.options.timesteps == "split" and not self._steps_known

    @property
    def saves_time(self) -> bool:
        """Whether a rank has less to do than one process would."""
        options = self._state.options
        return options.sooner or "split" in (options.batch, options.timesteps) or self.divides_passes

    def require_honoured(self) -> None:
        """At the first step: an option that nothing has acted on must not pass in silence.

        An adapter's offline training may go on under `timesteps`, since an online one may follow.
        """
        options = self._state.options
        if options.batch == "split" and not self._batch_known:
            raise UnsupportedError(
                f"{call_site()}: batch='split' needs an adapter or a DataLoader, through which hvdrl can divide "
                "the batch, and this step used neither. Draw batch_size // hvdrl.size() samples yourself."
            )
        if options.rollout_quorum and not self.cuts_rollouts:
            raise UnsupportedError(
                f"{call_site()}: rollout_quorum needs an adapter that can end a rollout early, as that of "
                "Stable-Baselines3 can for its on-policy algorithms, and this step is in none. Leave the option out."
            )
        if self.steps_ignored and not self._has_adapter:
            raise UnsupportedError(
                f"{call_site()}: timesteps='split' needs an adapter's online training loop, and this step is in "
                "none. Divide the number of steps by hvdrl.size() yourself."
            )

    @property
    def _ranks(self) -> int:
        return self._state.size if self._state.distributed else 1
