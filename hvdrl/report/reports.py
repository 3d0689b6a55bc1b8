"""All that one job says: its run, the figures that go there, and its start summary."""

from collections.abc import Callable

from torch.optim import Optimizer

from hvdrl.comm.group import Group
from hvdrl.comm.world import World
from hvdrl.options import Options
from hvdrl.plugins.patches import Patches
from hvdrl.report import console, outline, script_mlflow, tensorboard
from hvdrl.report.episodes import Episodes
from hvdrl.report.provenance import Provenance
from hvdrl.report.run import Run, SpooledRun
from hvdrl.report.speed import Speed
from hvdrl.report.summary import Summary


class Reports:
    def __init__(self, world: World | None, group: Group, options: Callable[[], Options]) -> None:
        """The options may change until the first step, so they are read when the run opens."""
        self._world = world
        self._rank = group.rank
        records = options().tracking and group.rank == 0
        self.run = SpooledRun(lambda: outline.params(world, options())) if records else Run()
        self.provenance = Provenance(self.run)
        self.episodes = Episodes(group, self.run)
        self.speed = Speed(group, self.run)
        self.summary = Summary(speaks=group.rank == 0)

    def take_over_loggers(self, patches: Patches, automatic: bool) -> None:
        """Rank 0's reach the run, and those of the other ranks reach nothing."""
        if isinstance(self.run, SpooledRun):
            script_mlflow.share_run(patches, self.run)
            if automatic:
                tensorboard.forward_scalars(patches, self.run)
                self.provenance.watch(patches)
        elif self._rank and automatic:
            console.silence(patches, self._rank)
            tensorboard.silence(patches)
            script_mlflow.use_scratch_store(patches)

    def start(self, optimizers: list[Optimizer], samples: int) -> None:
        """At the first step."""
        self.provenance.record()
        self.speed.start(samples)
        self.summary.show(outline.lines(self._world, optimizers), {"MLflow": self.run.describe()})
