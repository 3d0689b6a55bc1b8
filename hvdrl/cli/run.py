"""`hvdrl run`."""

import dataclasses
import os
import sys
from typing import Any

import click

from hvdrl.cli.flags import COUNT, FILE, given_options, job_options, require_script
from hvdrl.host.placement import placement
from hvdrl.launcher import script as scripts
from hvdrl.launcher.hosts import Hosts, gpu_count
from hvdrl.launcher.supervisor import GRACE, supervise


@click.command(context_settings={"allow_interspersed_args": False})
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
    type=click.FloatRange(min=0),
    default=GRACE,
    show_default=True,
    help="Seconds that the ranks get to save and exit after a signal.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@job_options()
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int | None,
    max_restarts: int,
    grace: float,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
    **flags: Any,
) -> scripts.Script:
    """Run an unedited script on several ranks. All that follows SCRIPT is the script's."""
    hosts = Hosts(**{field.name: flags.pop(field.name) for field in dataclasses.fields(Hosts)})
    place = placement()
    try:
        options = given_options(flags)
        slots = sum(hosts.slots.values())
        if place.launcher == "none":
            ranks = ranks or slots or hosts.min_np or gpu_count() or 1
            launcher_arguments = hosts.arguments(ranks)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    require_script(script, is_module)
    target = scripts.Script(script, is_module, list(arguments), options, os.getcwd())
    needs_launcher = bool(slots or hosts.elastic or max_restarts)
    if place.launcher != "none" and (needs_launcher or ranks not in (None, place.size)):
        raise click.UsageError(
            f"This is inside a launch of {place.size} ranks already. Leave out -np, the hosts and --max-restarts."
        )
    if place.launcher != "none" or (ranks == 1 and not needs_launcher):
        if not getattr(sys.flags, "safe_path", False):
            del sys.path[0]  # That of the `hvdrl` command. The script's takes its place.
        return target
    sys.exit(supervise(target, launcher_arguments, grace, max_restarts))
