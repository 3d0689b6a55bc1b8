"""`hvdrl install-horovod`."""

from pathlib import Path

import click

from hvdrl.errors import SetupError
from hvdrl.install import wheel


@click.command("install-horovod")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=wheel.default_cache,
    help="Where built wheels are kept.  [default: ~/.cache/hvdrl]",
)
@click.option("--force", is_flag=True, help="Build again even if a wheel is cached or installed.")
def install_horovod(cache_dir: Path, force: bool) -> None:
    """Build Horovod for the installed torch, and install it."""
    try:
        wheel.install(cache_dir, force, click.echo)
    except SetupError as error:
        raise click.ClickException(str(error)) from error
