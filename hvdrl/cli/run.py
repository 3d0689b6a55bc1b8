"""`hvdrl run`."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hvdrl.host.placement import placement
from hvdrl.launch import script as scripts
from hvdrl.launch.hosts import Hosts
from hvdrl.launch.supervisor import supervise
from hvdrl.options import FIELDS, SWITCH, TAGS, Options, parse_arguments

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_REPEATED: dict[str, Any] = {
    "multiple": True,
    "callback": lambda context, flag, given: "\n".join(given) or None,
}


def _job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, field in reversed(FIELDS.items()):
        flag, kind = name.replace("_", "-"), field.metadata["kind"]
        if kind is SWITCH:
            declaration, help = f"--{flag}/--no-{flag}", field.metadata["help"]
        else:
            declaration, help = f"--{flag}", f"{field.metadata['help']} Takes {kind.expected}."
        default = f"  [default: {field.default}]" * (field.default is not None)
        command = click.option(
            declaration, name, help=help + default, **_REPEATED if kind is TAGS else {"default": None}
        )(command)
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-np", "--num-proc", "ranks", type=_COUNT, help="How many ranks.  [default: one per slot or GPU, or 1]"
)
@click.option("-H", "--hosts", help="Hosts and their slots, as in a:4,b:4. They are reached by ssh.")
@click.option("--hostfile", type=_FILE, help="The same, with a `name slots=4` on each line.")
@click.option("--network-interface", help="The one that joins the hosts.  [default: found by probing]")
@click.option("--gloo", is_flag=True, help="Launch through Gloo instead of MPI.")
@click.option("--min-np", type=_COUNT, help="Elastic mode: go on with as few ranks as this.")
@click.option("--max-np", type=_COUNT, help="Elastic mode: grow to at most this many.")
@click.option("--host-discovery-script", type=_FILE, help="Elastic mode: prints a `name:slots` per line.")
@click.option("--max-restarts", type=click.IntRange(min=0), default=0, help="Launch again after a failure.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=120,
    show_default=True,
    help="Seconds that the ranks get to save and exit after a signal.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@_job_options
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
        options = parse_arguments({name: value for name, value in flags.items() if value is not None})
        dataclasses.replace(Options.from_environment(), **options)
        slots = sum(hosts.slots.values())
        if place.launcher == "none":
            ranks = ranks or slots or hosts.min_np or _gpu_count() or 1
            launcher_arguments = hosts.arguments(ranks)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if not is_module and not os.path.exists(script):
        hint = "Leave out `python`." if script.startswith("python") else "For a module, use -m."
        raise click.UsageError(f"There is no script {script!r} in {os.getcwd()}. {hint}")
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


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()
