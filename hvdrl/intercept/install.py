"""The list of all that a job's core patches, in the groups in which the job turns them on.

Some modules are not on it. `experience` is on only while something waits for it. `exits`, `debugger` and `trial` last
until the process exits, `horovodrun` runs in the launcher's process and `parsers` in a sweep's probe, and `spawning`
and `methods` are tools of the others.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

from hvdrl.base.patches import Patches
from hvdrl.base.state import JobState
from hvdrl.data.loaders import Loaders
from hvdrl.data.seeds import Seeds
from hvdrl.files.view import View
from hvdrl.host.devices import Hardware
from hvdrl.host.workers import Workers
from hvdrl.intercept import (
    backward,
    batches,
    children,
    clipping,
    console,
    draws,
    entropy,
    files,
    generators,
    gradients,
    graphs,
    loaders,
    modules,
    normalisers,
    optimizers,
    parameters,
    processes,
    script_mlflow,
    seeds,
    splitters,
    tensorboard,
    wandb,
)
from hvdrl.report.reports import Reports
from hvdrl.report.run import SpooledRun
from hvdrl.sync.batches import Batches
from hvdrl.sync.engine import Engine
from hvdrl.sync.statistics import Statistics


def reporting(patches: Patches, reports: Reports, state: JobState, rank: int, automatic: bool) -> None:
    """What rank 0 logs reaches the run, and what the other ranks log reaches nothing."""
    if automatic:
        console.install(patches, rank, state.options.show_ranks, state.options.output_dir)
    if isinstance(reports.run, SpooledRun):
        script_mlflow.share_run(patches, reports.run, state)
        if automatic:
            tensorboard.forward_scalars(patches, reports.run)
            seeds.record(patches, reports.provenance)
            optimizers.on_build(patches, reports.built)
            loaders.on_build(patches, reports.provenance.note_loader)
    elif rank and automatic:
        tensorboard.silence(patches)
        wandb.silence(patches)
        script_mlflow.shadow_stores(patches)


def one_process(patches: Patches, stepped: Callable[[Optimizer], None]) -> None:
    """All that a job without other ranks adds to `reporting`."""
    optimizers.count_steps(patches, stepped)


def steps(patches: Patches, engine: Engine) -> None:
    """Every step uses the mean of the ranks' gradients, and starts from the same model."""
    clipping.install(patches, engine.clipping)
    gradients.install(patches, engine.reducer.touches, engine.edits.reach)
    parameters.install(patches, engine.reviews.writes)
    patches.on_undo(engine.reducer.early.close)
    graphs.Graphs(patches, engine.reducer, engine.replaying)
    optimizers.install(patches, engine)
    backward.install(patches, engine.edits, engine.note_loss)
    # Last: those above import torch's compiler, which keeps the `Module.__init__` that it finds.
    if engine.discovery:
        modules.install(patches, engine.discovery)


def divided_batches(patches: Patches, whole: Batches) -> None:
    """What looks across a batch sees all ranks' parts."""
    batches.install(patches, whole)


def rank(
    patches: Patches, hardware: list[Hardware], number: int, state: JobState, workers: Workers
) -> Callable[[Any], None]:
    """A rank keeps to its part of the host, and its children follow it. See `children` for the result."""
    processes.install(patches, hardware, number)
    return children.install(patches, number, state, workers)


def randomness(
    patches: Patches, own_seeds: Seeds, refresh: Callable[[], None], restart: Callable[[], None]
) -> Callable[[], None]:
    """Random numbers are alike outside a training, and a rank's own inside. See `draws` for the result."""
    seeding = seeds.Seeding(own_seeds, refresh, restart)
    seeds.install(patches, seeding)
    generators.install(patches, seeding)
    entropy.install(patches, seeding)
    splitters.install(patches, seeding)
    return draws.install(patches, refresh)


def one_set_of_files(patches: Patches, view: View) -> None:
    """Only rank 0 writes what every rank writes, and a job with checkpoints hears of each write."""
    files.install(patches, view)


def vector_environments(patches: Patches, workers: Workers) -> None:
    """The job can reach the workers of Gymnasium's."""
    children.know_vector_environments(patches, workers)


def data(
    patches: Patches, sharded: Loaders, statistics: Statistics, workers: Workers, refresh: Callable[[], None]
) -> Callable[[Iterable[Any]], None]:
    """The ranks read different samples. See `normalisers` for the result."""
    loaders.install(patches, sharded)
    modules.before_drawing(patches, refresh)
    return normalisers.install(patches, statistics, workers)
