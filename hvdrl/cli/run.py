"""`hvdrl run`."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from hvdrl.comm.placement import placement
from hvdrl.errors import SetupError
from hvdrl.launch import script as scripts
from hvdrl.launch.supervisor import supervise
from hvdrl.options import FIELDS, SWITCH, Options, parse_arguments


def _job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, field in reversed(FIELDS.items()):
        flag, kind = name.replace("_", "-"), field.metadata["kind"]
        if kind is SWITCH:
            declaration, help = f"--{flag}/--no-{flag}", field.metadata["help"]
        else:
            declaration, help = f"--{flag}", f"{field.metadata['help']} Takes {kind.expected}."
        command = click.option(declaration, name, default=None, help=f"{help}  [default: {field.default}]")(
            command
        )
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-np",
    "--num-proc",
    "ranks",
    type=click.IntRange(min=1),
    help="How many ranks.  [default: one per GPU, or 1]",
)
@click.option("--gloo", is_flag=True, help="Launch through Gloo instead of MPI.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@_job_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int | None, gloo: bool, is_module: bool, script: str, arguments: tuple[str, ...], **flags: Any
) -> scripts.Script:
    """Run an unedited script on several ranks. All that follows SCRIPT is the script's."""
    try:
        Options.from_environment()
        options = parse_arguments({name: value for name, value in flags.items() if value is not None})
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if not is_module and not os.path.exists(script):
        hint = "Leave out `python`." if script.startswith("python") else "For a module, use -m."
        raise click.UsageError(f"There is no script {script!r} in {os.getcwd()}. {hint}")
    target = scripts.Script(script, is_module, list(arguments), options)
    place = placement()
    if place.launcher != "none" and ranks not in (None, place.size):
        raise click.UsageError(f"-np {ranks} was given inside a launch of {place.size} ranks. Leave it out.")
    ranks = 1 if place.launcher != "none" else ranks or _gpu_count() or 1
    if ranks == 1:
        if not getattr(sys.flags, "safe_path", False):
            del sys.path[0]  # That of the `hvdrl` command. The script's takes its place.
        return target
    try:
        sys.exit(supervise(target, ranks, ["--gloo"] if gloo else []))
    except SetupError as error:
        raise click.ClickException(str(error)) from error


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()
