"""`Rollouts`: how an adapter ends an on-policy rollout early on the ranks that are late."""

import math

from hvdrl.base.state import JobState
from hvdrl.comm.quorum import Quorum


class Rollouts:
    """Get it from `Session.rollouts()`. Every rank must then take as many optimizer steps as the others."""

    def __init__(self, quorum: Quorum, state: JobState, share: float, ranks: int) -> None:
        self._quorum = quorum
        self._state = state
        self._needed = math.ceil(share * ranks - 1e-9)
        if self._needed >= ranks:
            raise ValueError(
                f"rollout_quorum={share:g} waits for all {ranks} ranks, so no rollout would end early. "
                f"Use {math.floor(100 * (ranks - 1) / ranks) / 100:g} or less."
            )

    def begin(self) -> None:
        """At the start of a rollout."""
        self.release()
        self._quorum.begin()

    def is_late(self) -> bool:
        """Whether enough ranks have finished. Ask after every environment step; it does not wait."""
        return self._quorum.finished() >= self._needed

    def finish(self) -> None:
        """This rank has taken its last step. Call it before the next collective."""
        self._quorum.finish()

    def weigh(self, samples: int) -> dict[int, int]:
        """A collective. Until the next rollout, each rank's gradient counts by its samples, which are returned."""
        ranks = self._quorum.close(samples)
        if len(set(ranks.values())) > 1:
            self._state.weight = samples * len(ranks) / sum(ranks.values())
        return ranks

    def release(self) -> None:
        """The ranks count equally again. Call it when the training ends, in whatever way."""
        self._state.weight = None
