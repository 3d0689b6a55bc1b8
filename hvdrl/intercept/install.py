"""The list of all that a job's core patches, in the groups in which the job turns them on.

Two more modules are not on it. `exits` serves a job that lasts until the process exits, or that has failed, and
`horovodrun` runs in the launcher's process.
"""

from collections.abc import Callable

from torch.optim import Optimizer

from hvdrl.base.patches import Patches
from hvdrl.data.loaders import Loaders
from hvdrl.data.seeds import Seeds
from hvdrl.host.devices import Hardware
from hvdrl.intercept import (
    clipping,
    console,
    files,
    graphs,
    loaders,
    modules,
    optimizers,
    processes,
    script_mlflow,
    seeds,
    tensorboard,
    wandb,
)
from hvdrl.report.files import Files
from hvdrl.report.reports import Reports
from hvdrl.report.run import SpooledRun
from hvdrl.sync.engine import Engine


def reporting(patches: Patches, reports: Reports, rank: int, automatic: bool) -> None:
    """What rank 0 logs reaches the run, and what the other ranks log reaches nothing."""
    if isinstance(reports.run, SpooledRun):
        script_mlflow.share_run(patches, reports.run)
        if automatic:
            tensorboard.forward_scalars(patches, reports.run)
            seeds.record(patches, reports.provenance)
            loaders.on_build(patches, reports.provenance.note_loader)
    elif rank and automatic:
        console.silence(patches, rank)
        tensorboard.silence(patches)
        wandb.silence(patches)
        script_mlflow.use_scratch_store(patches)


def one_process(patches: Patches, stepped: Callable[[Optimizer], None]) -> None:
    """All that a job without other ranks adds to `reporting`."""
    optimizers.count_steps(patches, stepped)


def steps(patches: Patches, engine: Engine) -> None:
    """Every step uses the mean of the ranks' gradients, and starts from the same model."""
    clipping.install(patches, engine.clipping)
    graphs.Graphs(patches, engine.reducer, engine.replaying)
    optimizers.install(patches, engine)
    if (
        engine.discovery
    ):  # Last: those above import torch's compiler, which keeps the `Module.__init__` that it finds.
        modules.install(patches, engine.discovery)


def rank(patches: Patches, hardware: list[Hardware], number: int, own_seeds: Seeds) -> None:
    """A rank keeps to its part of the host and to its own random numbers, also while it works alone."""
    processes.install(patches, hardware, number)
    seeds.install(patches, own_seeds)


def data(patches: Patches, saved: Files, sharded: Loaders) -> None:
    """The ranks read different samples, and leave one set of files."""
    files.install(patches, saved)
    loaders.install(patches, sharded)
