"""`hvdrl run`."""

import dataclasses
import math
import os
import sys
from typing import Any

import click

from hvdrl.cli.flags import COUNT, FILE, Command, Seconds, given_options, job_options, require_script
from hvdrl.host import slurm
from hvdrl.host.placement import placement
from hvdrl.launcher import script as scripts
from hvdrl.launcher.hosts import Hosts, gpu_count
from hvdrl.launcher.launches import GRACE, Launcher
from hvdrl.launcher.supervisor import supervise

_INTERFACE_VARIABLES = ("HOROVOD_GLOO_IFACE", "OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME")


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.option(
    "-np", "--num-proc", "ranks", type=COUNT, help="How many ranks.  [default: one per slot or GPU, or 1]"
)
@click.option("-H", "--hosts", help="Hosts and their slots, as in a:4,b:4. They are reached by ssh.")
@click.option("--hostfile", type=FILE, help="The same, with a `name slots=4` on each line.")
@click.option("--network-interface", help="The one that joins the hosts.  [default: found by probing]")
@click.option("--gloo", is_flag=True, help="Launch through Gloo instead of MPI.")
@click.option("--min-np", type=COUNT, help="Elastic mode: go on with as few ranks as this.")
@click.option("--max-np", type=COUNT, help="Elastic mode: grow to at most this many.")
@click.option("--host-discovery-script", type=FILE, help="Elastic mode: prints a `name:slots` per line.")
@click.option("--max-restarts", type=click.IntRange(min=0), default=0, help="Launch again after a failure.")
@click.option(
    "--grace",
    type=Seconds(),
    help=f"How long the ranks get to save and exit after a signal.  [default: {GRACE} s; Slurm's own]",
)
@click.option(
    "--requeue", is_flag=True, help="Under Slurm: once a signal has made the job save, queue it again."
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@job_options()
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int | None,
    max_restarts: int,
    grace: float | None,
    requeue: bool,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
    **flags: Any,
) -> scripts.Script:
    """Run an unedited script on several ranks. All that follows SCRIPT is the script's."""
    hosts = Hosts(**{field.name: flags.pop(field.name) for field in dataclasses.fields(Hosts)})
    place, launcher = placement(), None
    try:
        options = given_options(flags)
        if place.launcher == "none":
            launcher = _launcher(hosts, ranks, grace, max_restarts, requeue)
        elif hosts.slots or hosts.elastic or max_restarts or requeue or ranks not in (None, place.size):
            raise ValueError(
                f"This is inside a launch of {place.size} ranks already. Leave out -np, the hosts, --max-restarts "
                "and --requeue, or start `hvdrl run` by itself."
            )
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    require_script(script, is_module)
    target = scripts.Script(script, is_module, list(arguments), options, os.getcwd())
    if launcher:
        sys.exit(supervise(target, launcher))
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # That of the `hvdrl` command. The script's takes its place.
    return target


def _launcher(
    hosts: Hosts, ranks: int | None, grace: float | None, max_restarts: int, requeue: bool
) -> Launcher | None:
    """None if this process can be the only rank."""
    job = None if hosts.elastic else slurm.allocation()
    if requeue and job is None:
        raise ValueError("--requeue is for a Slurm job, and this is none. Elsewhere, use --max-restarts.")
    if job and hosts.slots:
        job = (
            job._replace(slots=hosts.slots, cores=hosts.slots)
            if hosts.slots.keys() <= job.cores.keys()
            else None
        )
    ranks = ranks or sum((job.slots if job else hosts.slots).values()) or hosts.min_np or gpu_count() or 1
    arguments, nodes = hosts.arguments(ranks), job.spread(ranks) if job else None
    is_here = job is None or job.is_here
    if ranks == 1 and is_here and not (hosts.slots or hosts.elastic or max_restarts or requeue):
        return None
    if job and hosts.network_interface:
        os.environ |= dict.fromkeys(_INTERFACE_VARIABLES, hosts.network_interface)
    grace = (math.inf if job else GRACE) if grace is None else grace
    gpus = job.gpus if job else {}
    return Launcher(arguments, nodes, grace, max_restarts, job.job if job and requeue else None, gpus)
