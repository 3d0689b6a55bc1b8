"""Episode returns and environment steps, pooled over the ranks, as metrics of the run."""

from time import perf_counter
from typing import NamedTuple

from hvdrl.comm.group import Group
from hvdrl.report.run import Run


class _Tally(NamedTuple):
    steps: int
    episodes: int
    returns: float
    lengths: float


class Episodes:
    """Collects this rank's counts between two reports."""

    def __init__(self, group: Group, run: Run) -> None:
        self.steps = 0
        """This rank's environment steps since the last report. Adapters add to it."""
        self._group = group
        self._run = run
        self._finished: list[tuple[float, float]] = []
        self._clock: float | None = None

    def add(self, episode_return: float, length: float) -> None:
        self._finished.append((float(episode_return), float(length)))

    def report(self) -> None:
        """A collective. The means cover the episodes that have ended since the last report."""
        finished = self._finished
        own = _Tally(self.steps, len(finished), sum(r for r, _ in finished), sum(n for _, n in finished))
        self.steps, self._finished = 0, []
        new = _Tally(*map(sum, zip(*self._group.gather("pool the episodes", own).values(), strict=True)))
        if not (new.steps or new.episodes):
            return
        training = self._run.training
        training.total_steps += new.steps
        training.total_episodes += new.episodes
        figures: dict[str, float] = {"env_steps": training.total_steps, "episodes": training.total_episodes}
        if new.episodes:
            figures["episode_return"] = new.returns / new.episodes
            figures["episode_length"] = new.lengths / new.episodes
        before, self._clock = self._clock, perf_counter()
        if before is not None:
            figures["env_steps_per_second"] = new.steps / (self._clock - before)
        self._run.own_metrics({"hvdrl": figures})
