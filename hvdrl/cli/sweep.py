"""`hvdrl sweep`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from hvdrl.cli.flags import COUNT, FILE, ONCE, Command, given_options, job_options, require_script
from hvdrl.cli.report import show
from hvdrl.errors import HvdrlError
from hvdrl.host import slurm
from hvdrl.host.placement import placement
from hvdrl.launcher.hosts import Hosts, gpu_count
from hvdrl.launcher.launches import GRACE
from hvdrl.launcher.script import Script


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.option(
    "--seeds", **ONCE, help="How many seeds, from 0; or the seeds themselves, as in 1,2,7 or 10-14."
)
@click.option("--grid", "entries", multiple=True, help="A setting and its values, as in lr=1e-4,3e-4.")
@click.option("--seed-flag", help="The script's name for its seed.  [default: found by itself]")
@click.option("--metric", multiple=True, help="What the closing tables compare.  [default: each return]")
@click.option(
    "-np", "--num-proc", "ranks", type=COUNT, default=1, show_default=True, help="Ranks of each trial."
)
@click.option(
    "-j", "--jobs", type=COUNT, help="Trials at a time.  [default: as many as the GPUs or cores take]"
)
@click.option(
    "--per-gpu", type=COUNT, default=1, show_default=True, help="Trials that share a GPU, or a slot."
)
@click.option("-H", "--hosts", help="Hosts and their slots, as in a:4,b:4. They must share this folder.")
@click.option("--hostfile", type=FILE, help="The same, with a `name slots=4` on each line.")
@click.option("--network-interface", help="The one that joins the hosts.  [default: found by probing]")
@click.option("--gloo", is_flag=True, help="Launch through Gloo instead of MPI.")
@click.option("--dir", "path", type=click.Path(file_okay=False, path_type=Path), help="[default: in sweeps/]")
@click.option("--checkpoints/--no-checkpoints", default=True, help="Let an interrupted trial resume.")
@click.option("--dry-run", is_flag=True, help="List the trials, and run none.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@job_options(but=("checkpoint_dir", "run_name", "resume"))
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def sweep(
    script: str, arguments: tuple[str, ...], dry_run: bool, metric: tuple[str, ...], **flags: Any
) -> None:
    """Run an unedited script for each seed and setting, and compare the results. All that follows SCRIPT is its own."""
    if placement().size > 1:
        raise click.UsageError(
            "A sweep starts its own ranks. Run it once, and give it -np for the ranks of a trial."
        )
    if misplaced := [word for word in arguments if word.partition("=")[0] in ("--grid", "--dry-run")]:
        raise click.UsageError(
            f"{misplaced[0]} comes after the script, which would get it. Put it before {script}."
        )
    require_script(script, flags["is_module"])
    try:
        plan = _plan(script, list(arguments), **flags)
        code = plan.show() if dry_run else plan.run()
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if plan.parent and not code:
        code = _report(plan.folder.path, metric)
    sys.exit(code)


def _plan(
    script: str,
    arguments: list[str],
    *,
    seeds: str | None,
    entries: tuple[str, ...],
    seed_flag: str | None,
    ranks: int,
    jobs: int | None,
    per_gpu: int,
    hosts: str | None,
    hostfile: Path | None,
    network_interface: str | None,
    gloo: bool,
    path: Path | None,
    checkpoints: bool,
    is_module: bool,
    **flags: Any,
) -> Any:
    from hvdrl.experiment.folder import SweepFolder
    from hvdrl.experiment.grid import Grid
    from hvdrl.experiment.plan import Plan
    from hvdrl.experiment.seats import seats

    grid, slots = Grid.parse(entries, seeds), Hosts(hosts, hostfile).slots
    if not slots and (job := slurm.allocation()) and (len(job.cores) > 1 or not job.is_here):
        slots = job.gpus or job.cores
    target = Script(script, is_module, arguments, given_options(flags), os.getcwd())
    places = seats(slots, 0 if slots else gpu_count(), ranks, per_gpu, jobs)
    launcher = [*["--gloo"] * gloo, *[f"--network-interface={network_interface}"] * bool(network_interface)]
    return Plan(
        target, grid, SweepFolder(path, target, ranks), places, ranks, launcher, seed_flag, checkpoints, GRACE
    )


def _report(folder: Path, metric: tuple[str, ...]) -> int:
    """A script that logs no return does not fail the command."""
    from hvdrl.report.history import StoreError

    print(file=sys.stderr)
    try:
        show([str(folder)], {"metric": metric})
    except HvdrlError as error:
        again = shlex.join(["hvdrl", "report", os.path.relpath(folder)])
        print(f"All trials have finished, but the report has not. {error} Then run: {again}", file=sys.stderr)
        return int(bool(metric) or isinstance(error, StoreError))
    return 0
