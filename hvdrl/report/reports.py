"""All that one job says: its run, the figures that go there, and its start summary."""

from collections.abc import Mapping

from torch.optim import Optimizer

from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.comm.world import World
from hvdrl.report import outline, verdict
from hvdrl.report.episodes import Episodes
from hvdrl.report.provenance import Provenance
from hvdrl.report.run import Run, SpooledRun
from hvdrl.report.speed import Speed
from hvdrl.report.summary import Summary


class Reports:
    """Only rank 0's run records anything, and only its summary prints."""

    def __init__(self, world: World | None, group: Group, state: JobState, automatic: bool) -> None:
        """The options may change until the first step, so they are read when the run opens."""
        self._world, self._state = world, state
        records = state.options.tracking and group.rank == 0
        self.run = SpooledRun(state, lambda: outline.params(world, state.options)) if records else Run(state)
        self.provenance = Provenance(self.run, enabled=records and automatic)
        self.episodes = Episodes(group, self.run)
        self.speed = Speed(group, self.run, state)
        self.summary = Summary(speaks=group.rank == 0)
        state.note = self.summary.note
        if isinstance(self.run, SpooledRun):
            self.run.on_training = self.provenance.begin_another

    def built(self, optimizer: Optimizer) -> None:
        """It may be the start of another training, which its first step will show."""
        if not self._state.on_the_side:
            self.run.sequence.built(optimizer)
            self.provenance.note_optimizer(optimizer)
            self._state.on_next_step = self._stepped

    def batch(self, own: int, whole: int, remark: str) -> None:
        self.summary.note("batch", f"{own} per rank, {whole} per step{remark}")
        self.run.params({"hvdrl.batch_per_rank": own, "hvdrl.effective_batch": whole}, again=True)

    def scaled(self, name: str, before: float, after: float, remark: str) -> None:
        """A value that `sooner` has changed."""
        shown = name.replace(f" {before:g}", "", 1)  # The number is there to keep the params apart.
        self.summary.note("sooner", f"{shown}: {_number(before)} -> {_number(after)}{remark}")
        key = "_".join(name.replace(":", " ").split())
        self.run.params({"hvdrl.scaled": {key: {"before": before, "after": after}}}, again=True)

    def conclude(self, checks: int, scales: Mapping[str, verdict.Scale]) -> None:
        """At the end of a job that has gone well."""
        self.summary.conclude(verdict.lines(self.speed.spent, self._state.size, checks, scales))

    def start(self, optimizers: list[Optimizer]) -> None:
        """At the first step."""
        self.run.look_for_new_training()
        self.provenance.record()
        self.speed.start()
        self.summary.show(outline.lines(self._world, optimizers), {"MLflow": self.run.describe()})

    def _stepped(self, optimizer: Optimizer) -> None:
        self.run.look_for_new_training()
        self.provenance.record_optimizers()


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
