"""`hvdrl install-horovod`."""

from pathlib import Path

import click

from hvdrl.base.environment import cache_folder
from hvdrl.install import target, wheel


@click.command("install-horovod")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=cache_folder,
    help="Where built wheels are kept.  [default: ~/.cache/hvdrl]",
)
@click.option("--force", is_flag=True, help="Build again even if a wheel is cached or installed.")
@click.option(
    "--sdist",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="horovod-0.28.1.tar.gz, where pip cannot download it.",
)
@click.option("--without-mpi", is_flag=True, help="Build for Gloo alone, even if there is an MPI.")
@click.option("--without-nccl", is_flag=True, help="Build without CUDA, even if torch has it.")
def install_horovod(
    cache_dir: Path, force: bool, sdist: Path | None, without_mpi: bool, without_nccl: bool
) -> None:
    """Build Horovod for the installed torch, and install it."""
    wheel.install(
        target.current_target(not without_mpi, not without_nccl), cache_dir, force, sdist, click.echo
    )
